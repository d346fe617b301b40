"""DQN on CartPole-v1, 50k steps, with a stream for each dueling head, rescaled values and DI-engine's epsilon."""

config = dict(
    max_env_step=50_000,
    env=dict(id="CartPole-v1"),
    policy=dict(
        type="dqn",
        nstep=10,
        value_rescaling=True,
        eps=dict(type="exp_decay", start=0.95, end=0.05, steps=3_000),
        model=dict(hidden_sizes=[64], stream_sizes=[64], dueling=True, norm="layer"),
        collect=dict(n_sample=256),
        learn=dict(lr=dict(start=2e-3, end=0), update_per_collect=128, target_update_every=128),
    ),
)
