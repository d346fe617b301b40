"""R2D2 on CartPole-v1 without its velocities, 100k steps. As in the paper, it sees its last action and reward."""

config = dict(
    max_env_step=100_000,
    env=dict(id="CartPole-v1", wrappers=["pipeline.envs.blind:positions_only"], num_envs=4),
    policy=dict(
        type="dqn",
        gamma=0.997,
        nstep=10,
        value_rescaling=True,
        eps=dict(start=1.0, end=0.01, fraction=0.1),
        model=dict(recurrent="gru", dueling=True, max_seq_len=8, burn_in=2),
        collect=dict(n_sample=8),
        learn=dict(lr=dict(start=7e-4, end=0), target_update_every=50),
        connectors=dict(env_to_model=["previous_action_reward", "normalize_observations"]),
    ),
    replay=dict(sampler=dict(type="prioritized", alpha=0.5, beta=0.6)),
)
