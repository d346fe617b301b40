"""Behaviour cloning on 100 expert episodes of Pendulum-v1, 5k updates."""

config = dict(
    max_env_step=5_000,
    dataset="pipeline.datasets.pendulum:demonstrations",
    env=dict(id="Pendulum-v1"),
    policy=dict(
        type="bc",
        model=dict(hidden_sizes=[64, 64]),
        learn=dict(lr=dict(start=5e-3, end=0)),
    ),
    eval=dict(every=5_000),
)
