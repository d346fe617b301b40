"""IMPALA on CartPole-v1, 200k steps. Launched, it collects asynchronously."""

config = dict(
    max_env_step=200_000,
    env=dict(id="CartPole-v1", num_envs=8),
    policy=dict(
        type="impala",
        collect=dict(n_sample=256),
        learn=dict(lr=dict(start=3e-3, end=0), entropy_weight=0.005),
        connectors=dict(learner=["normalize_rewards"]),
    ),
    eval=dict(every=50_000),
)
