"""MAPPO on MPE's simple_spread, 300k joint steps. Needs the extra `multiagent`."""

config = dict(
    max_env_step=300_000,
    env=dict(id="mpe2:simple_spread_v4", num_envs=40),
    policy=dict(
        type="mappo",
        gamma=0.9,
        gae_lambda=0.7,
        model=dict(activation="relu"),
        collect=dict(n_sample=1000),
        learn=dict(lr=dict(start=3e-3, end=0), epochs=4, batch_size=1000, entropy_weight=0.01),
        connectors=dict(learner=["normalize_rewards"]),
    ),
    eval=dict(every=100_000, episodes=40),
)
