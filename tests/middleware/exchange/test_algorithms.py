"""Memory, masks, teams, self-play, hindsight and offline learning under `rlpipe launch`."""

import numpy as np
import pytest

from pipeline import UsageError, load_policy
from pipeline.cli.launch import add_exchangers
from pipeline.cluster import launch as launching
from pipeline.cluster.job import Job
from pipeline.cluster.plan import Plan
from tests.support.helpers import metrics, recorded
from tests.support.launcher import Launcher, notes, with_recipe
from tests.support.learning import assert_echoes, returns
from tests.support.puzzle_envs import ECHO

launch = Launcher()
GRU = {"policy.model.recurrent": "gru", "policy.model.memory_size": 16}


def assert_learners_agree():
    first, second = ([each["weights"] for each in notes(node, "weights")] for node in range(2))
    assert (first == second, len(set(first)) > 3) == (True, True)


def test_asynchronous_impala_remembers_and_mixes_actions():
    kwargs = dict(action="MultiDiscrete", delay=1)
    settings = {"env.id": ECHO, "env.kwargs": kwargs, "max_env_step": 5000, "policy.learn.lr": 5e-3}
    launch(with_recipe("impala", settings | GRU))
    assert_echoes(load_policy("run"), **kwargs)


def test_a_team_trains_on_two_learners():
    launch(with_recipe("mappo", GRU | {"env.id": "tests.support.game_envs:HighCard"}), "--learners=2", collectors=1)
    assert_learners_agree()


def test_r2d2_plays_itself_with_masks_on_two_learners():
    game = {
        "env.id": "tests.support.game_envs:HighCard",
        "env.kwargs.where": "info",
        "self_play": dict(every=50, pool_size=3),
    }
    brief = {"max_env_step": 300, "policy.collect.n_sample": 20, "replay.sampler": "prioritized", "log.every": 1}
    launch(with_recipe("dqn", GRU | game | brief), "--learners=2", collectors=1)
    assert_learners_agree()
    assert metrics("run")[-1]["opponents"] == 3  # As the collector counted them.


def test_collectors_relabel_their_own_episodes():
    bitflip, brief = "pipeline.envs.bitflip:BitFlip-v0", ["max_env_step=2000", "eval.every=0", "run_dir=run"]
    launch("bitflip_her", "env.kwargs.bits=4", *brief)
    assert np.mean(returns(load_policy("run"), bitflip, dict(bits=4), 30)) > 0.9


def test_offline_learners_need_no_collector_and_resume():
    toy = "tests.support.toy_envs:Drift-v0", dict(continuous=True)
    settings = recorded(*toy, 100) | {"env.id": toy[0], "env.kwargs": toy[1], "max_env_step": 20, "eval.every": 10}
    launch(with_recipe("iql", settings), "--learners=2", "--evaluators=1", collectors=0)
    assert launch.rlpipe("resume", "run", "max_env_step=30").returncode == 0
    assert_learners_agree()
    assert (metrics("run")[-1]["train_iter"], "eval_value" in metrics("run")[-1]) == (30, True)


def test_online_learning_without_collectors_is_refused():
    with pytest.raises(UsageError, match="only offline learning"):
        launching.launch_job(Job("cartpole_ppo", (), Plan(collectors=0), add_exchangers))
