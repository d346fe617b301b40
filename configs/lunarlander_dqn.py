"""Dueling double DQN with n-step returns on LunarLander-v3, 100k steps. Needs the extra `box2d`."""

config = dict(
    max_env_step=100_000,
    env=dict(id="LunarLander-v3"),
    policy=dict(
        type="dqn",
        nstep=3,
        eps=dict(type="exp", start=1.0, end=0.03, fraction=0.8),
        model=dict(hidden_sizes=[128, 128], dueling=True),
        collect=dict(n_sample=4),
        learn=dict(lr=dict(start=1e-3, end=0), batch_size=128, update_per_collect=4, target_update_every=250),
    ),
)
