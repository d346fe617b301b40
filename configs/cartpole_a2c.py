"""A2C on CartPole-v1, 200k steps."""

config = dict(
    max_env_step=200_000,
    env=dict(id="CartPole-v1"),
    policy=dict(
        type="a2c",
        learn=dict(lr=dict(start=2e-3, end=0)),
        connectors=dict(learner=["normalize_rewards"]),
    ),
    eval=dict(every=50_000),
)
