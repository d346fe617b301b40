"""Double DQN with n-step returns on MountainCar-v0, 120k steps."""

config = dict(
    max_env_step=120_000,
    env=dict(id="MountainCar-v0"),
    policy=dict(
        type="dqn",
        gamma=0.99,
        nstep=4,
        eps=dict(start=1.0, end=0.05, fraction=0.2),
        connectors=dict(env_to_model=["normalize_observations"]),
        model=dict(hidden_sizes=[128, 128]),
        collect=dict(n_sample=16),
        learn=dict(lr=dict(start=2e-3, end=0), batch_size=128, update_per_collect=8, target_update_every=300),
    ),
)
