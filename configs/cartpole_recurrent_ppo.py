"""PPO with a GRU on CartPole-v1 without its velocities, 200k steps."""

config = dict(
    max_env_step=200_000,
    env=dict(id="CartPole-v1", wrappers=["pipeline.envs.blind:positions_only"]),
    policy=dict(
        type="ppo",
        gamma=0.98,
        model=dict(recurrent="gru", max_seq_len=16),
        collect=dict(n_sample=512),
        learn=dict(lr=dict(start=1e-3, end=0), batch_size=256),
        connectors=dict(env_to_model=["normalize_observations"], learner=["normalize_rewards"]),
    ),
    eval=dict(every=50_000),
)
