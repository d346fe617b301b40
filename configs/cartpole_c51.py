"""C51 on CartPole-v1, 50k steps."""

config = dict(
    max_env_step=50_000,
    env=dict(id="CartPole-v1"),
    policy=dict(
        type="c51",
        atoms=21,
        v_min=0,
        v_max=100,
        nstep=3,
        eps=dict(end=0.04, fraction=0.16),
        model=dict(hidden_sizes=[256, 256]),
        collect=dict(n_sample=256),
        learn=dict(lr=dict(start=2e-3, end=0), update_per_collect=64, target_update_every=64),
    ),
)
