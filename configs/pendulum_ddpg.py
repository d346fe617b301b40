"""DDPG on Pendulum-v1, 12k steps."""

config = dict(
    max_env_step=12_000,
    env=dict(id="Pendulum-v1"),
    policy=dict(type="ddpg", gamma=0.98, model=dict(hidden_sizes=[128, 128])),
    eval=dict(every=4_000),
)
