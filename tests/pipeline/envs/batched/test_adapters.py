"""The adapters of GPU simulators, on stand-ins that have their interfaces."""

from contextlib import closing
from functools import partial

import pytest
import torch

import middleware as mw
from pipeline import ConfigError, evaluate, train
from pipeline.envs import BatchedEnvManager, Mjlab, make_env_manager
from pipeline.training import resume_run
from tests.support.helpers import config, long_case, metrics, run
from tests.support.pretend_device import DEVICE, pretend_device
from tests.support.resumable import crashed
from tests.support.simulator_stand_ins import TASK, install

ADAPTERS = {"isaac2": "IsaacLab", "isaac3": "IsaacLab", "maniskill": "ManiSkill", "mjlab": "Mjlab"}


def config_for(name, monkeypatch, algorithm="ppo", device="cpu", overrides=None, **kwargs):
    install(name, monkeypatch)
    env = {"env.type": "batched", "env.id": f"pipeline.envs:{ADAPTERS[name]}", "env.num_envs": 2, "fused": False}
    env |= {"env.kwargs": {"task": TASK, "device": device} | kwargs, "device": device, "policy.collect.n_sample": 10}
    return config(algorithm, env | (overrides or {}))


class Steady:
    """Env 0 stands still and times out, and env 1 fails at its third step."""

    def __init__(self, device="cpu"):
        self.device = device

    def collect(self, obs):
        return {"action": torch.tensor([[0.0], [2.0]])}

    def reset(self, env_ids):
        pass


def rows_of(cfg):
    (ctx,) = run(mw.StepCollector(cfg, Steady(cfg.device), make_env_manager(cfg)))
    return ctx.trajectories


@pytest.mark.parametrize("name", ADAPTERS)
def test_final_observations_and_time_outs_are_found_where_each_simulator_puts_them(name, monkeypatch, caplog):
    with pretend_device():
        rows = rows_of(config_for(name, monkeypatch, device=DEVICE))
        assert rows.obs.policy.device.type == DEVICE
        rows = rows.to("cpu")
    assert rows.obs.policy[:, 0].tolist() == [0, 1, 2, 3, 0, 0, 1, 2, 0, 1]
    assert (rows.truncated.nonzero().tolist(), rows.terminated.nonzero().tolist()) == ([[3]], [[7]])
    # Without final observations, an episode's last row has the observation before it, and never the next episode's.
    lost = name == "isaac2"
    assert rows.next_obs.policy[:, 0].tolist() == [1, 2, 3, 4 - lost, 1, 1, 2, 3 - lost, 1, 2]
    assert ("no final observations" in caplog.text) == lost


@pytest.mark.parametrize("name", ["isaac3", "maniskill", "mjlab"])
def test_the_configs_time_limit_reaches_the_simulator(name, monkeypatch):
    rows = rows_of(config_for(name, monkeypatch, overrides={"env.max_episode_steps": 5}))
    assert rows.truncated.nonzero().tolist() == [[4]]


def test_a_finite_horizon_terminates(monkeypatch):
    class Finite(Mjlab):
        def configure(self, cfg):
            cfg.is_finite_horizon = True

    install("mjlab", monkeypatch)
    env = BatchedEnvManager(partial(Finite, task=TASK, device="cpu"), 2)
    rows = run(mw.PPOFStepCollector(0, Steady(), env, 10))[0].trajectories
    assert (rows.terminated.nonzero().tolist(), rows.truncated.any()) == ([[3], [7]], False)


def test_maniskill_can_ignore_terminations_and_report_them_in_its_info(monkeypatch):
    cfg = config_for("maniskill", monkeypatch, overrides={"env.info_keys": ["fail"]}, ignore_terminations=True)
    rows = rows_of(cfg)
    assert (rows.done.nonzero().tolist(), rows.info_fail.nonzero().tolist()) == ([[3], [8]], [[7], [8]])
    with closing(make_env_manager(cfg)) as env:
        assert env.call("render", 1)[0].shape == (8, 8, 3)


@pytest.mark.parametrize(
    ("name", "algorithm"), [("isaac3", "ppo"), long_case("maniskill", "ppo"), long_case("mjlab", "sac")]
)
def test_a_run_evaluates_and_resumes_with_new_episodes(name, algorithm, monkeypatch, caplog):
    overrides = {"max_env_step": 40, "eval.every": 20, "eval.episodes": 2, "checkpoint.every": 10}
    overrides |= {"recipe": "tests.support.resumable:standard", "policy.learn.batch_size": 5}
    overrides |= {"policy.random_collect_size": 10, "policy.learn.update_per_collect": 1} if algorithm == "sac" else {}
    kwargs = {} if name == "maniskill" else {"action_limit": 1}
    run_dir = crashed(config_for(name, monkeypatch, algorithm, overrides=overrides, **kwargs), 30)
    assert resume_run(run_dir)["env_step"] == 40
    assert "can't be put back in mid-episode" in caplog.text
    assert "this simulator can't save one" in caplog.text
    assert metrics(run_dir)[-1]["eval_value"] == evaluate(run_dir).mean_return == 4


@pytest.mark.parametrize(
    ("name", "overrides", "kwargs", "said"),
    [
        ("mjlab", {}, {"task": "Counting-v1"}, "mjlab has no task 'Counting-v1'. Did you mean 'Counting-v0'"),
        ("maniskill", {}, {"task": "os:Counting-v0"}, "ManiSkill has no task"),
        ("mjlab", {}, {"action_limit": -1}, "action_limit: it is a number above 0"),
        ("mjlab", {"env.id": "pipeline.envs:IsaacLab"}, {}, "needs a package that is missing: .*isaaclab"),
        ("isaac2", {"eval.every": 7}, {}, "eval.every: IsaacLab allows one instance .* Set it to 80 or so"),
    ],
)
def test_bad_settings_are_named(name, overrides, kwargs, said, monkeypatch):
    with pytest.raises(ConfigError, match=said):
        train(config_for(name, monkeypatch, overrides=overrides, **kwargs))
