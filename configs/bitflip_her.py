"""DQN with hindsight replay on flipping 15 bits, 100k steps. The return is the success rate."""

config = dict(
    max_env_step=100_000,
    env=dict(id="pipeline.envs.bitflip:BitFlip-v0", kwargs=dict(bits=15), num_envs=8),
    policy=dict(
        type="dqn",
        gamma=0.9,
        eps=dict(end=0.1),
        model=dict(hidden_sizes=[256]),
        collect=dict(n_sample=16),
        learn=dict(batch_size=128, update_per_collect=4, target_update_every=200),
    ),
    hindsight=dict(goals=8),
    replay=dict(size=500_000),
    eval=dict(every=20_000, episodes=50),
)
