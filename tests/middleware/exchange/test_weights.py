"""Copying a policy's acting state to another node's policy."""

import pickle

import pytest
import torch

from middleware.exchange.weights import load_weights, weights_of
from pipeline.data import trees
from pipeline.training import composed
from tests.support.helpers import config, policy_for, same_tensors


@pytest.mark.parametrize("algorithm", ["ppo", "ippo", "mappo"])
def test_normalisation_statistics_travel_with_the_weights(algorithm):
    cfg = config(algorithm, {"policy.connectors.env_to_model": ["normalize_observations"], "run_dir": "run"})
    with composed(cfg) as task:
        task.run(1)
        sender = next(each.policy for each in task.adopted if hasattr(each, "policy"))
    receiver = policy_for(cfg)
    connectors, statistics = receiver.connectors, sender.connectors.state_dict()
    assert not trees.equal(connectors.state_dict(), statistics)
    load_weights([receiver], weights_of([sender]))
    assert trees.equal(connectors.state_dict(), statistics)
    assert receiver.connectors is connectors
    assert same_tensors(receiver.model.state_dict(), sender.model.state_dict())


class Narrow(torch.nn.Module):
    def __init__(self, dtype, value):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.full((2,), value).to(dtype))

    collect = reset = learn = print


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn])
def test_weights_travel_as_a_copy_also_in_a_type_that_numpy_lacks(dtype):
    sender, receiver = Narrow(dtype, 1.5), Narrow(dtype, 0.0)
    before, weights = weights_of([receiver]), weights_of([sender])
    sender.weight.data.fill_(3)
    load_weights([receiver], pickle.loads(pickle.dumps(weights)), before)
    assert (receiver.weight.dtype, receiver.weight.float().tolist()) == (dtype, [1.5, 1.5])
