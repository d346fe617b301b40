"""A run gives the same weights whatever the program has set for all of torch."""

from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from pipeline import ConfigError, load_policy
from pipeline.models.networks import QNetwork
from pipeline.training import resume_run
from tests.support.helpers import config, policy_for, same_tensors, trained


@contextmanager
def changed(read, write, value):
    before = read()
    write(value)
    try:
        yield
        assert read() == value, "it is left as the program set it"
    finally:
        write(before)


SETTINGS = {
    "float64": partial(changed, torch.get_default_dtype, torch.set_default_dtype, torch.float64),
    "device": partial(torch.device, "meta"),
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "autocast": partial(torch.autocast, "cpu"),
    "deterministic": partial(
        changed, torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms, True
    ),
}
RUNS = {
    "ppo": {"max_env_step": 128, "fused": False},
    "c51": {"max_env_step": 110, "policy.model.noisy": True, "replay.sampler": "prioritized"},
    "sac": {"max_env_step": 104, "policy.learn.optimizer": "rmsprop", "fused": False},
    "ippo": {"max_env_step": 128, "policy.model.recurrent": "gru", "policy.model.memory_size": 8, "fused": False},
}


def trained_and_resumed(algorithm):
    run_dir = trained(algorithm, RUNS[algorithm] | {"eval.every": 100, "eval.episodes": 1, "env.max_episode_steps": 20})
    resume_run(run_dir, {"max_env_step": RUNS[algorithm]["max_env_step"] + 4})
    return load_policy(run_dir)


@pytest.mark.long
@pytest.mark.parametrize("algorithm", RUNS)
def test_no_setting_changes_what_is_learned(algorithm):
    usual = trained_and_resumed(algorithm)
    for name, setting in SETTINGS.items():
        with setting():
            policy = trained_and_resumed(algorithm)
        assert same_tensors(policy.state_dict(), usual.state_dict()), name


@pytest.mark.parametrize("name", SETTINGS)
def test_a_setting_may_begin_after_the_policy_is_built(name):
    policy, obs = policy_for(config("c51", {"fused": False})), np.ones((2, 4), np.float32)
    usual = policy.value(obs)
    with SETTINGS[name]():
        value = policy.value(obs)
    assert torch.equal(value, usual)


@pytest.mark.parametrize(
    ("name", "words"),
    [("float64", "set_default_dtype"), ("device", "default device 'meta'"), ("inference_mode", "inference_mode")],
)
def test_a_network_that_a_setting_has_spoiled_is_refused_with_its_name(name, words):
    with SETTINGS[name](), pytest.raises(ConfigError, match=words) as raised:
        policy_for(config("dqn"), nn.Linear(4, 2))
    assert "It must have" not in str(raised.value)


def test_a_failure_inside_the_built_in_network_is_not_blamed_on_its_signature():
    def fail(module, inputs):
        if isinstance(module, QNetwork):
            raise RuntimeError("a hook on every module")

    with nn.modules.module.register_module_forward_pre_hook(fail), pytest.raises(ConfigError) as raised:
        policy_for(config("dqn"))
    assert "a hook on every module (" in str(raised.value)
    assert "It must have" not in str(raised.value)
