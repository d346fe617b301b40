"""TD3 on Pendulum-v1, 20k steps."""

config = dict(
    max_env_step=20_000,
    env=dict(id="Pendulum-v1"),
    policy=dict(
        type="td3",
        gamma=0.98,
        model=dict(hidden_sizes=[128, 128]),
        learn=dict(lr=dict(start=2e-3, end=0)),
    ),
    eval=dict(every=4_000),
)
