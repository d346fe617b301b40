"""The defaults that a policy of three methods is given."""

import threading

import pytest
import torch

from pipeline import UsageError
from pipeline.policies.adapter import PolicyAdapter, PolicyFactory, adapt
from pipeline.policies.protocol import PolicyProtocol
from tests.support.helpers import Scripted, config, policy_for

MEMBERS = {name for name in vars(PolicyProtocol) if not name.startswith("_")}


def test_a_built_in_policy_and_the_adapter_have_every_member_of_the_protocol():
    policy = policy_for(config("ppo"))
    assert adapt(policy) is policy
    assert (MEMBERS - set(dir(policy)), MEMBERS - set(dir(PolicyAdapter))) == (set(), set())


def test_three_methods_are_forwarded_and_the_rest_has_defaults():
    own = Scripted()
    policy = adapt(PolicyFactory(lambda: own))
    policy.reset([2])
    policy.set_step(10)
    assert (policy.learn([0] * 3), own.resets) == ({"rows": 3}, [[2]])
    assert policy.greedy(torch.zeros(2, 3))["action"].tolist() == [1, 1]
    assert (policy.device, policy.has_memory, policy.checkpointed_objects()) == ("cpu", False, [own])
    absent = policy.connectors, policy.masks, policy.initial_state(2), policy.transition_hook(), policy.cfg
    assert absent == (None,) * 5


def test_without_greedy_collect_is_called_with_eps_0_if_it_takes_that():
    class Exploring(Scripted):
        def collect(self, obs, eps=0.5):
            return {"action": eps}

    assert (adapt(Exploring()).greedy(None), adapt(Exploring()).collect(None)) == ({"action": 0}, {"action": 0.5})


def test_evaluation_gets_a_copy_and_needs_greedy_where_there_can_be_none():
    own = Scripted()
    adapt(own).evaluation_copy().reset([0])
    assert own.resets == []
    own.lock = threading.Lock()
    with pytest.raises(UsageError, match="Scripted has no greedy"):
        adapt(own).evaluation_copy()
    own.greedy = own.collect
    assert adapt(own).evaluation_copy() is None
