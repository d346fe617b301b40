"""PPO on Hopper-v5, 1M steps. Needs the extra `mujoco`."""

config = dict(
    max_env_step=1_000_000,
    env=dict(id="Hopper-v5", num_envs=8),
    policy=dict(
        type="ppo",
        gamma=0.995,
        gae_lambda=0.95,
        connectors=dict(env_to_model=["normalize_observations"], learner=["normalize_rewards"]),
        model=dict(hidden_sizes=[128, 128], log_std_init=-1),
        collect=dict(n_sample=2048),
        learn=dict(lr=dict(start=3e-4, end=0), epochs=10, batch_size=64),
    ),
    eval=dict(every=100_000),
)
