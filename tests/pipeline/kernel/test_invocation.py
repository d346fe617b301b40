"""What a command decides holds inside its block, and nowhere else."""

import pytest

from pipeline import load_config, task
from pipeline.kernel.invocation import current_invocation, invoked
from pipeline.kernel.router import Router


def test_decisions_end_with_their_block_also_after_an_error():
    def fail():
        with invoked(overrides=["seed=5"], router=Router(node_id=3)):
            assert (load_config("cartpole_ppo").seed, task.router.node_id) == (5, 3)
            raise KeyError

    with pytest.raises(KeyError):
        fail()
    assert (load_config("cartpole_ppo").seed, task.router.node_id) == (0, 0)


def test_an_inner_block_inherits_decisions_and_keeps_its_own_record():
    with invoked(overrides=["seed=5"]) as outer:
        load_config("cartpole_ppo")
        with invoked(is_command=True):
            assert load_config("cartpole_dqn").seed == 5
            assert [each.number for each in current_invocation().config_loads] == [0]
        assert ([each.result.policy.type for each in outer.config_loads], outer.is_command) == (["ppo"], False)


def test_a_fixed_config_answers_that_call_of_the_block_whatever_was_loaded_before():
    stored = load_config("cartpole_ppo", ["seed=7"])
    with invoked(fixed_configs={1: stored}):
        assert [load_config("cartpole_ppo").seed for _ in range(3)] == [0, 7, 0]
