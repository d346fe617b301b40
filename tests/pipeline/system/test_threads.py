import pytest
import torch

from pipeline.cluster.plan import Plan
from pipeline.kernel.invocation import invoked
from pipeline.system.threads import allowed_threads, usable_cores
from tests.support.helpers import config, policy_for


def test_no_more_threads_than_cores():
    try:
        assert policy_for(config("dqn", {"threads": 1024})).threads == torch.get_num_threads() == usable_cores()
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize(("backend", "sharing"), [("process", 2), ("ray", 1)])
def test_collectors_on_one_machine_share_its_cores(backend, sharing):
    with invoked(router=Plan(collectors=2, backend=backend).router(1, None)):
        assert allowed_threads(1024) == max(1, usable_cores() // sharing)
