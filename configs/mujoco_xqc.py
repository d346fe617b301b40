"""A slim XQC on HalfCheetah-v4, or with `env.id` on another MuJoCo task, 100k steps. Needs the extra `mujoco`."""

config = dict(
    max_env_step=100_000,
    env=dict(id="HalfCheetah-v4"),
    policy=dict(
        type="xqc",
        atoms=48,
        v_min=-2,
        v_max=5,
        model=dict(hidden_sizes=[128, 128], critic_sizes=[128, 128, 128]),
        collect=dict(n_sample=8),
        learn=dict(
            lr=dict(start=1.5e-3, end=1.5e-4),
            batch_size=128,
            update_per_collect=16,
            tau=0.02,
            # High at first, so that a seed does not keep the first gait that it finds. A fast gait needs less noise.
            target_entropy=dict(start=0, end=-5, type="cosine"),
        ),
    ),
)
