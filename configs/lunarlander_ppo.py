"""PPO on LunarLander-v3, 1M steps. Needs the extra `box2d`."""

config = dict(
    max_env_step=1_000_000,
    env=dict(id="LunarLander-v3", num_envs=16),
    policy=dict(
        type="ppo",
        gamma=0.999,
        gae_lambda=0.98,
        connectors=dict(env_to_model=["normalize_observations"], learner=["normalize_rewards"]),
        collect=dict(n_sample=8192),
        # With an entropy weight of 0.01, a seed can take most of the run to pass a return of 200.
        learn=dict(lr=dict(start=1e-3, end=0), epochs=10, batch_size=128, entropy_weight=0.001),
    ),
    eval=dict(every=100_000),
)
