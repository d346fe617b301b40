import torch

from pipeline import Role, Task
from pipeline.router import Router
from pipeline.threads import allowed_threads, usable_cores
from tests.helpers import config, policy_for


def test_no_more_threads_than_cores():
    try:
        assert policy_for(config("dqn", {"threads": 1024})).threads == torch.get_num_threads() == usable_cores()
    finally:
        torch.set_num_threads(1)


def test_under_launch_only_a_learner_gets_several():
    for role, expected in ((Role.COLLECTOR, 1), (Role.EVALUATOR, 1), (Role.LEARNER, usable_cores())):
        node = Task()
        node.router = Router(is_active=True, roles=frozenset([role]))
        with node.start():
            assert allowed_threads(1024) == expected
