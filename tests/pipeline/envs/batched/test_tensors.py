"""A `BatchedEnv` on tensors, as its manager and evaluation see it: through the host."""

from functools import partial

import numpy as np
import pytest
import torch

from pipeline import ConfigError, UsageError, train
from pipeline.data import trees
from pipeline.envs import BatchedEnvManager, make_env_manager
from pipeline.envs.batched.random_streams import RandomStreams
from pipeline.envs.batched.tensor_streams import TensorStreams
from tests.support.helpers import config, long_case, metrics, rlpipe_process, trained
from tests.support.pretend_device import DEVICE, pretend_device
from tests.support.resumable import outcome
from tests.support.tensor_envs import Homing, homing

BRIEF = {"max_env_step": 48, "policy.collect.n_sample": 16, "policy.learn.epochs": 1, "log.every": 16}


def test_the_streams_draw_on_a_device_what_they_draw_as_arrays():
    with pretend_device() as device:
        drawn = []
        with device.raising_on_reads():
            for streams in (RandomStreams(3), TensorStreams(3, DEVICE)):
                streams.seed([0, 7, 2**31 - 1])
                streams.next_step()
                drawn.append([streams.uniform([0, -5], 2, 2), streams.integers(-1, 9, (2, 2)), streams.normal(1, 2)])
        (uniform, whole, normal), ours = drawn[0], [each.cpu().numpy() for each in drawn[1]]
    assert np.array_equal(ours[0], uniform.astype(np.float32))
    assert np.array_equal(ours[1], whole)
    assert ours[2] == pytest.approx(normal, rel=1e-6)


@pytest.mark.parametrize("kind", ["batched", long_case("serial")])
def test_a_managers_own_step_has_arrays_and_env_device_reaches_the_env(kind):
    with pretend_device():
        settings = homing(None, {"env.type": kind, "env.kwargs": {}})
        ours, theirs = (make_env_manager(config("ppo", settings | {"env.device": each})) for each in (DEVICE, None))
        for action in np.random.default_rng(0).uniform(-2, 2, (8, 4, 1)):
            one, other = ours.step(action), theirs.step(action)
            assert trees.equal({"": one.obs, "next": ours.ready_obs}, {"": other.obs, "next": theirs.ready_obs})
            assert one.finished == other.finished
        env = ours.env if kind == "batched" else ours.get_attr("batch")[0]
        assert env.place.device.type == DEVICE


def test_attributes_are_read_and_set_by_row_and_survive_a_resume():
    with pretend_device():
        env, twin = (BatchedEnvManager(partial(Homing, device=DEVICE), 3) for _ in range(2))
        env.set_attr("wind", 0.5, [1])
        env.set_attr("pay", 2.0)
        twin.load_state_dict(env.state_dict())
        assert (twin.get_attr("wind", [1]), twin.get_attr("pay", [0])) == ([0.5], [2.0])
        action = np.zeros((3, 1), np.float32)
        assert twin.step(action).reward.tolist() == env.step(action).reward.tolist()


def test_a_device_that_is_missing_or_not_passed_on_is_named():
    class Forgetful(Homing):
        def __init__(self, num_envs):
            super().__init__(num_envs)
            self.device = torch.device("cpu")

    with pytest.raises(UsageError, match=r"call super\(\).__init__\(num_envs, device\)"):
        BatchedEnvManager(Forgetful, 2).launch()
    with pytest.raises(ConfigError, match="the env asks for 'cuda:99', but torch sees"):
        BatchedEnvManager(partial(Homing, device="cuda:99"), 2).launch()


@pytest.mark.parametrize("device", ["cpu", long_case(None)])
def test_evaluation_borrows_a_sole_instance_and_leaves_training_as_it_was(device):
    results = []
    for name in ("Homing", "SoleHoming"):
        overrides = {"env.id": f"tests.support.tensor_envs:{name}", "eval.every": 16, "eval.episodes": 3}
        results.append(outcome(trained("ppo", homing(device, BRIEF | overrides))))
    assert results[0] == results[1]
    assert sum("eval_value" in line for line in results[1][2]) == 3


def test_a_sole_instance_that_cannot_save_starts_new_episodes_after_an_evaluation(caplog):
    overrides = {"env.id": "tests.support.tensor_envs:SoleHoming", "eval.every": 32, "eval.episodes": 3}
    train(config("ppo", homing("cpu", BRIEF | overrides, saves=False)))
    assert caplog.text.count("each evaluation cuts training's episodes") == 1
    with pytest.raises(ConfigError, match=r"eval.num_envs: .* training's 4 envs, and can't have 5"):
        train(config("ppo", homing("cpu", BRIEF | overrides | {"eval.episodes": 5, "eval.num_envs": 5})))


@pytest.mark.long
def test_a_launched_collector_sends_its_rows_and_the_leader_evaluates_on_its_sole_instance():
    settings = homing("cpu", BRIEF | {"env.id": "tests.support.tensor_envs:SoleHoming", "eval.every": 32})
    typed = [f"{key}={value}" for key, value in (settings | {"run_dir": "run"}).items()]
    result = rlpipe_process("launch", "cartpole_ppo", "--collectors", 1, *typed)
    assert result.returncode == 0, result.stderr
    assert (metrics("run")[-1]["env_step"], "eval_value" in metrics("run")[-1]) == (48, True)
