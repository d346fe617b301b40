"""DDPG on Pendulum-v1, 20k steps."""

config = dict(
    max_env_step=20_000,
    env=dict(id="Pendulum-v1"),
    policy=dict(type="ddpg", gamma=0.98, model=dict(hidden_sizes=[128, 128])),
    eval=dict(every=5_000),
)
