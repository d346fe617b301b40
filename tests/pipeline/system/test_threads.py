from types import SimpleNamespace

import pytest
import torch

from pipeline.cluster.plan import Plan
from pipeline.kernel.router import Router, this_process
from pipeline.system.threads import allowed_threads, usable_cores
from tests.support.helpers import config, policy_for


def test_no_more_threads_than_cores():
    try:
        assert policy_for(config("dqn", {"threads": 1024})).threads == torch.get_num_threads() == usable_cores()
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize(("backend", "sharing"), [("process", 2), ("ray", 1)])
def test_collectors_on_one_machine_share_its_cores(backend, sharing, monkeypatch):
    link = SimpleNamespace(plan=Plan(collectors=2, backend=backend))
    monkeypatch.setattr(this_process, "router", Router(is_active=True, peers=2, link=link))
    assert allowed_threads(1024) == max(1, usable_cores() // sharing)
