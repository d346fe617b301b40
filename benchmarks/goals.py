"""The score that each shipped config must reach."""

from typing import NamedTuple


class Goal(NamedTuple):
    score: float
    seeds: int = 5
    published: float | None = None  # RL Baselines3 Zoo's benchmark.md: one run, on LunarLander-v2 and MuJoCo v3.


PUBLISHED = {
    "cartpole_ppo": Goal(495, published=500),
    "acrobot_ppo": Goal(-80, published=-73.5),
    "lunarlander_ppo": Goal(242, published=242),
    "hopper_ppo": Goal(2_400, seeds=3, published=2_410),
    "halfcheetah_ppo": Goal(4_000, seeds=3, published=5_819),
    "cartpole_dqn": Goal(495, published=500),
    "mountaincar_dqn": Goal(-110, published=-100.8),
    "lunarlander_dqn": Goal(154, published=154),
    "pendulum_sac": Goal(-160, published=-157),
    "pendulum_td3": Goal(-160, published=-152),
}
_ON_CARTPOLE = ("impala", "a2c", "c51", "qrdqn", "rainbow", "discrete_sac", "recurrent_ppo", "r2d2")
FURTHER = {
    **{f"cartpole_{name}": Goal(475, seeds=3) for name in _ON_CARTPOLE},
    **{f"pendulum_{name}": Goal(-200, seeds=3) for name in ("ddpg", "bc", "cql")},
    "pendulum_iql": Goal(-430, seeds=3),
    "bitflip_her": Goal(0.9, seeds=3),
    "spread_ippo": Goal(-20, seeds=3),
    "spread_mappo": Goal(-19.95, seeds=3),
}
GOALS = PUBLISHED | FURTHER

# Trained on our batched envs, and scored on Gymnasium's own. The other configs have wrappers, or no batched env.
_ON_BATCHED = (
    *("cartpole_ppo", "acrobot_ppo", "hopper_ppo", "halfcheetah_ppo", "cartpole_dqn", "mountaincar_dqn"),
    *("pendulum_sac", "pendulum_td3", "pendulum_ddpg"),
    *(f"cartpole_{name}" for name in ("impala", "a2c", "c51", "qrdqn", "rainbow", "discrete_sac")),
)
BATCHED = {f"{name}-batched": GOALS[name]._replace(published=None) for name in _ON_BATCHED}
