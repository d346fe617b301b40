"""The rows of docs/reference/results.md: what each trains, the score that it must reach, and the published one."""

import math
from typing import NamedTuple


class Goal(NamedTuple):
    """One row. It trains the config of its name, or of the part of that before a dash, with these overrides."""

    score: float
    seeds: int = 3
    published: str = ""
    overrides: tuple[str, ...] = ()
    scored_with: tuple[str, ...] = ()  # Overrides of the env on which the runs are scored.
    most_cpu_minutes: float = math.inf


class Table(NamedTuple):
    """A section of the page, whose first table has these rows."""

    heading: str
    last_columns: tuple[str, ...]
    goals: dict[str, Goal]


_ZOO = {
    "cartpole_ppo": Goal(495, 5, "500"),
    "acrobot_ppo": Goal(-80, 5, "-73.5"),
    "lunarlander_ppo": Goal(242, 5, "242"),
    "hopper_ppo": Goal(2_400, 3, "2410"),
    "halfcheetah_ppo": Goal(4_000, 3, "5819"),
    "cartpole_dqn": Goal(495, 5, "500"),
    "mountaincar_dqn": Goal(-110, 5, "-100.8"),
    "lunarlander_dqn": Goal(154, 5, "154"),
    "pendulum_sac": Goal(-160, 5, "-157"),
    "pendulum_td3": Goal(-160, 5, "-152"),
}

_ON_CARTPOLE = ("impala", "a2c", "dueling_dqn", "c51", "qrdqn", "rainbow", "pqn", "discrete_sac")
_ON_PENDULUM = ("ddpg", "crossq", "tqc", "xqc", "droq", "rlpd", "gail", "dagger", "bc", "td3_bc", "cql", "cql_lagrange")
_FURTHER = {
    **{f"cartpole_{name}": Goal(475) for name in (*_ON_CARTPOLE, "recurrent_ppo", "r2d2", "r2d2_prev_action")},
    **{f"pendulum_{name}": Goal(-200) for name in _ON_PENDULUM},
    # Halfway from the data's mean return, -705.5, to that of the expert in it, -154.6.
    **dict.fromkeys(["pendulum_iql", "pendulum_iql_scaled"], Goal(-430)),
    "mountaincar_rnd": Goal(-150),  # A policy that never reaches the flag returns -200.
    "bitflip_her": Goal(0.9),
    "spread_ippo": Goal(-20),
    "spread_mappo": Goal(-19.95),  # A cost 25% below that of random play, which returns -26.6.
}

# The other configs have wrappers, or no batched env.
_ON_BATCHED = (
    *("cartpole_ppo", "acrobot_ppo", "hopper_ppo", "halfcheetah_ppo", "cartpole_dqn", "mountaincar_dqn"),
    *("pendulum_sac", "pendulum_td3", "pendulum_ddpg"),
    *(f"cartpole_{name}" for name in ("impala", "a2c", "c51", "qrdqn", "rainbow", "discrete_sac")),
)
_BATCHED = {
    f"{name}-batched": (_ZOO | _FURTHER)[name]._replace(
        overrides=("env.type=batched",), scored_with=("env.type=serial",)
    )
    for name in _ON_BATCHED
}


def _on_mujoco(config: str, source: str, minutes: float = math.inf, **tasks: tuple[int, int]) -> dict[str, Goal]:
    """Make a row for each v4 task, from the score to reach within these CPU minutes and the published score."""
    return {
        f"{config}-{task.lower()}": Goal(
            score, published=f"{published} ({source})", overrides=(f"env.id={task}-v4",), most_cpu_minutes=minutes
        )
        for task, (score, published) in tasks.items()
    }


_MUJOCO = {
    **_on_mujoco("mujoco_xqc", "XQC", 30, HalfCheetah=(7_300, 8_597), Hopper=(2_200, 2_828), Walker2d=(2_500, 3_612)),
    **_on_mujoco("mujoco_sac", "SAC", HalfCheetah=(5_000, 6_156), Hopper=(800, 1_103), Walker2d=(500, 690)),
    **_on_mujoco("mujoco_ppo", "Tianshou", Walker2d=(3_000, 3_589), Ant=(2_500, 3_258), Hopper=(2_600, 2_609)),
}

_GAMES = {
    "minatar_pqn": Goal(25, published="28 (gymnax's PPO)"),
    "pong_dqn_slim": Goal(15, seeds=1, published="21 (the highest possible)", most_cpu_minutes=240),
}

TABLES = {
    "published": Table("Against published scores", ("published", "seconds"), _ZOO),
    "further": Table("Further configs", ("CPU minutes",), _FURTHER),
    "mujoco": Table("MuJoCo", ("CPU minutes", "published"), _MUJOCO),
    "games": Table("MinAtar and Atari", ("CPU minutes", "published"), _GAMES),
    "batched": Table("On batched envs", ("CPU minutes",), _BATCHED),
}
