"""SAC on Pendulum-v1, 20k steps."""

config = dict(
    max_env_step=20_000,
    env=dict(id="Pendulum-v1"),
    policy=dict(type="sac", learn=dict(lr=1e-3)),
    eval=dict(every=2_000),
)
