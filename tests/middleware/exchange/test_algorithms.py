"""RNNs, masks, teams, self-play, hindsight and offline learning under `rlpipe launch`."""

import numpy as np
import pytest

from pipeline import load_policy
from tests.support.helpers import metrics, recorded
from tests.support.launcher import InProcessLauncher, assert_learners_agree, summary, with_recipe
from tests.support.learning import assert_echoes, returns
from tests.support.puzzle_envs import ECHO

launch = InProcessLauncher()
GRU = {"policy.model.recurrent": "gru", "policy.model.memory_size": 16}


@pytest.mark.long
def test_asynchronous_impala_remembers_and_mixes_actions():
    kwargs = dict(action="MultiDiscrete", delay=1)
    settings = {"env.id": ECHO, "env.kwargs": kwargs, "max_env_step": 5000, "policy.learn.lr": 5e-3}
    launch(with_recipe("impala", settings | GRU))
    assert_echoes(load_policy("run"), **kwargs)


@pytest.mark.long
def test_a_team_trains_on_two_learners():
    launch(with_recipe("mappo", GRU | {"env.id": "tests.support.game_envs:HighCard"}), "--learners=2", collectors=1)
    assert_learners_agree()


@pytest.mark.long
def test_a_team_is_scored_on_an_evaluator_node():
    settings = {"policy.connectors.env_to_model": ["normalize_observations"], "eval.every": 256, "eval.episodes": 2}
    launch(with_recipe("ippo", settings), "--evaluators=1", collectors=1)
    assert summary()["eval_value"] is not None
    assert load_policy("run", best=True)


@pytest.mark.long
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


@pytest.mark.long
def test_collectors_relabel_their_own_episodes():
    bitflip, brief = "pipeline.envs.bitflip:BitFlip-v0", ["max_env_step=2000", "eval.every=0", "run_dir=run"]
    launch("bitflip_her", "env.kwargs.bits=4", *brief)
    assert np.mean(returns(load_policy("run"), bitflip, dict(bits=4), 30)) > 0.9


@pytest.mark.long
def test_offline_learners_need_no_collector_and_resume():
    toy = "tests.support.toy_envs:Drift-v0", dict(continuous=True)
    settings = recorded(*toy, 100) | {"env.id": toy[0], "env.kwargs": toy[1], "max_env_step": 20, "eval.every": 10}
    launch(with_recipe("iql", settings), "--learners=2", "--evaluators=1", collectors=0)
    assert launch.rlpipe("resume", "run", "max_env_step=30").returncode == 0
    assert_learners_agree()
    assert (metrics("run")[-1]["train_iter"], "eval_value" in metrics("run")[-1]) == (30, True)
