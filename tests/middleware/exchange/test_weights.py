"""Copying a policy's acting state to another node's policy."""

import pytest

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
