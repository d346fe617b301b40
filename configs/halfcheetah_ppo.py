"""PPO on HalfCheetah-v5, 1M steps. Needs the extra `mujoco`."""

config = dict(
    max_env_step=1_000_000,
    env=dict(id="HalfCheetah-v5", num_envs=4),
    policy=dict(
        type="ppo",
        gamma=0.98,
        gae_lambda=0.92,
        connectors=dict(env_to_model=["normalize_observations"], learner=["normalize_rewards"]),
        model=dict(hidden_sizes=[256, 256], activation="relu", log_std_init=-1.6),
        collect=dict(n_sample=1024),
        learn=dict(
            lr=dict(start=1e-4, end=0),
            clip_ratio=0.15,
            epochs=15,
            batch_size=128,
            entropy_weight=0.0004,
            max_grad_norm=0.8,
        ),
    ),
    eval=dict(every=100_000),
)
