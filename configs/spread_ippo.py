"""IPPO on MPE's simple_spread, 500k joint steps. Needs the extra `multiagent`."""

config = dict(
    max_env_step=500_000,
    env=dict(id="mpe2:simple_spread_v4"),
    policy=dict(
        type="ippo",
        gamma=0.95,
        collect=dict(n_sample=1000),
        learn=dict(lr=dict(start=1e-3, end=0), batch_size=500, entropy_weight=0.01),
        connectors=dict(learner=["normalize_rewards"]),
    ),
    eval=dict(every=100_000),
)
