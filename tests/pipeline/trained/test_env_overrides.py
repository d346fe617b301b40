"""`rlpipe eval` and `play` on a changed env."""

import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from pipeline import ConfigError
from pipeline.cli.main import main
from pipeline.plots.play import record_video
from pipeline.trained.run_evaluation import score_run
from tests.support.helpers import untrained_run

COUNTER = {"env.id": "tests.support.toy_envs:Counter-v0", "env.kwargs.length": 3}  # It pays 1 a step.


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_eval_plays_the_changed_env_and_leaves_the_run_as_it_was():
    before = contents(run_dir := untrained_run("ppo", COUNTER))
    result = CliRunner().invoke(main, ["eval", "RUN", "env.kwargs.length=5", "--episodes", "2", "--json"])
    assert json.loads(result.stdout)["returns"] == [5, 5]
    assert score_run(run_dir, 2, 0) == [3, 3]
    assert contents(run_dir) == before


def test_the_number_of_envs_can_change_with_their_own_arguments():
    overrides = {"env.num_envs": 2, "env.per_env_kwargs": [{"length": 1}, {"length": 2}]}
    assert score_run(untrained_run("ppo", COUNTER), 4, 0, overrides=overrides) == [1, 1, 2, 2]


def test_a_run_from_worker_processes_can_be_scored_in_this_one():
    untrained_run("ppo", COUNTER | {"env.type": "async", "env.backend": "threading", "env.min_get": 1})
    assert score_run("RUN", 1, 0, overrides=["env.type=serial", "env.backend=none", "env.min_get=none"]) == [3]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("policy.learn.lr=1", "policy.learn: this has no effect"),
        ("seed=1", "Pass --seed"),
        ("eval.episodes=3", "Pass --episodes"),
        ("env.info_keys=[t]", "only the envs of training"),
        ("env.kwarg.length=2", r"env\.kwarg\.length: unknown key"),
        ("env.max_episode_steps=0", "env.max_episode_steps: got 0"),
        ("runs/second", "is not an override"),
        ("env.id=Acrobot-v1", r"(?s)env.id: the env's observation space is now Box.*\(6,\).*trained for Box.*\(4,\)"),
    ],
)
def test_an_override_that_cannot_work_is_refused(override, message):
    with pytest.raises(ConfigError, match=message):
        score_run(untrained_run("ppo"), 1, 0, overrides=[override])


@pytest.mark.filterwarnings("ignore:.*precision lowered")
def test_the_range_of_actions_may_widen_but_not_narrow():
    def rescaled(to):
        kwargs = {"min_action": -to, "max_action": to}
        return {"env.wrappers": [{"name": "gymnasium.wrappers:RescaleAction", "kwargs": kwargs}]}

    untrained_run("sac", {"env.max_episode_steps": 2})  # Pendulum's torque is within 2.
    assert len(score_run("RUN", 1, 0, overrides=rescaled(3.0))) == 1
    with pytest.raises(ConfigError, match=r"action space is now Box\(-1.0, 1.0"):
        score_run("RUN", 1, 0, overrides=rescaled(1.0))


def test_play_refuses_the_keys_of_many_envs():
    with pytest.raises(ConfigError, match=r"env\.num_envs: this has no effect, because play runs one env"):
        record_video(untrained_run("ppo"), "out.gif", 1, 0, overrides=["env.num_envs=2"])


@pytest.mark.long
def test_play_films_the_changed_env():
    untrained_run("ppo")
    result = CliRunner().invoke(main, ["play", "RUN", "env.max_episode_steps=2", "--video", "out.gif"])
    assert result.stdout.startswith("Returns: 2.0\n")
    assert Path("out.gif").exists()
