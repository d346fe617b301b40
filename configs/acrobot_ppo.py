"""PPO on Acrobot-v1, 1M steps."""

config = dict(
    max_env_step=1_000_000,
    env=dict(id="Acrobot-v1", num_envs=16),
    policy=dict(
        type="ppo",
        gae_lambda=0.94,
        connectors=dict(env_to_model=["normalize_observations"], learner=["normalize_rewards"]),
        collect=dict(n_sample=4096),
        learn=dict(lr=dict(start=1e-3, end=0), epochs=10, batch_size=128),
    ),
    eval=dict(every=100_000),
)
