"""Discrete SAC on CartPole-v1, 50k steps."""

config = dict(
    max_env_step=50_000,
    env=dict(id="CartPole-v1"),
    policy=dict(type="discrete_sac", nstep=3, learn=dict(lr=dict(start=2e-3, end=0))),
)
