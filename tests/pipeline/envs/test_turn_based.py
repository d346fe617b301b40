from contextlib import closing

import pytest

from pipeline.envs import make_env_manager
from tests.support.helpers import config
from tests.support.suite_envs import Turns

AT_ONCE = [[1, 0], [0, 1], [1, 0], [3, 4]]  # What each move earns the two agents.
ON_THEIR_TURNS = [[0, 0], [1, 0], [0, 1], [4, 4]]  # last() reports a move's reward when the mover is next to act.


@pytest.mark.parametrize(
    ("pays", "expected"),
    [
        *((each, AT_ONCE) for each in ("both ways", "rewards", "running total", "bonus by last")),
        *((each, ON_THEIR_TURNS) for each in ("last", "own last")),
    ],
)
def test_each_agent_gets_its_5_however_the_env_pays(pays, expected, caplog):
    with closing(
        make_env_manager(config("ippo", {"env.id": Turns, "env.num_envs": 1, "env.kwargs.pays": pays}))
    ) as env:
        steps = [env.step({"first": [0], "second": [0]}) for _ in range(8)]
    assert [[step.obs[agent]["reward"].item() for agent in ("first", "second")] for step in steps] == expected * 2
    assert [episode.total_reward for step in steps for episode in step.finished] == [5, 5]
    mismatch = "last() gives first a reward of 4, but its `rewards` add up to 1"
    assert caplog.text.count(mismatch) == len(caplog.records) == (pays == "bonus by last")


def test_the_return_against_a_random_opponent_has_what_last_pays():
    cfg = config("ppo", {"env.id": Turns, "env.num_envs": 1, "env.kwargs.pays": "last", "self_play": {}})
    with closing(make_env_manager(cfg, evaluation=True)) as env:
        assert [episode.total_reward for _ in range(12) for episode in env.step([0]).finished] == [5] * 6
