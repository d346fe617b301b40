"""PPO on CartPole-v1, 100k steps."""

config = dict(
    max_env_step=100_000,
    env=dict(id="CartPole-v1", num_envs=8),
    policy=dict(
        type="ppo",
        gamma=0.98,
        gae_lambda=0.8,
        collect=dict(n_sample=256),
        learn=dict(lr=dict(start=1e-3, end=0), clip_ratio=dict(start=0.2, end=0), batch_size=256, epochs=20),
    ),
    eval=dict(every=20_000),
)
