"""Rainbow on CartPole-v1, 50k steps: double, dueling and noisy C51, 10-step returns and priorities."""

config = dict(
    max_env_step=50_000,
    env=dict(id="CartPole-v1"),
    policy=dict(
        type="c51",
        atoms=51,
        v_min=0,
        v_max=100,
        nstep=10,
        eps=0,
        model=dict(dueling=True, noisy=True),
        collect=dict(n_sample=256),
        learn=dict(lr=dict(start=2e-3, end=0), update_per_collect=128, target_update_every=128),
    ),
    replay=dict(sampler=dict(type="prioritized", alpha=0.5)),
)
