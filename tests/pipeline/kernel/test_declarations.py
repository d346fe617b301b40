"""The options of `declare` that place a middleware in the task and name its state."""

from pathlib import Path

import pytest

from middleware import CkptSaver
from pipeline import Context, Role, Task, declare
from pipeline.kernel.router import Router
from pipeline.kernel.wiring import summarize
from pipeline.runs.checkpoints.numbered import list_checkpoints, load_checkpoint
from tests.support.helpers import config, policy_for, run


class Noting:
    def __init__(self, name, notes):
        self.name, self.notes = name, notes

    def __call__(self, ctx):
        self.notes.append(self.name)

    def on_iteration_end(self, ctx):
        self.notes.append(f"end of {self.name}")


def test_runs_first_and_ends_last_hold_wherever_a_middleware_is_added():
    notes = []
    run(declare(ends_last=True)(Noting("a", notes)), Noting("b", notes), declare(runs_first=True)(Noting("c", notes)))
    assert notes == ["c", "a", "b", "end of b", "end of c", "end of a"]


def test_before_run_is_called_in_every_run_and_on_start_in_the_first():
    notes = []
    step = Noting("step", [])
    step.on_start, step.before_run = lambda ctx: notes.append("start"), lambda ctx: notes.append("run")
    with Task().start() as task:
        task.use(step).run(2)
        task.run(2)
    assert notes == ["start", "run", "run"]


@pytest.mark.parametrize(("node_id", "kept"), [(0, ["any", "leader"]), (1, ["any"])])
def test_only_node_0_keeps_a_leader_only_middleware(node_id, kept):
    task = Task()
    task.router = Router(is_active=True, node_id=node_id, roles=frozenset({Role.LEARNER}), link=object())
    with task.start(ctx=Context()):
        task.use(declare(role=Role.LEARNER)(Noting("any", [])))
        task.use(declare(role=Role.LEARNER, leader_only=True)(Noting("leader", [])))
        assert [each.name for each in task.adopted] == kept


def test_a_subclass_that_declares_its_own_fields_keeps_the_options_of_its_base():
    @declare(role=Role.LEARNER, reads=["train_iter"])
    class Saver(CkptSaver):
        pass

    policy = policy_for(config("ppo"))
    assert summarize(Saver(policy, "run")).options == ["ends_last", "leader_only"]
    assert summarize(declare(leader_only=False)(Saver(policy, "run"))).options == ["ends_last"]


def test_state_name_is_the_checkpoint_key_of_a_middleware_and_of_what_it_holds():
    @declare(state_name="visits")
    class Table:
        def state_dict(self):
            return 2

    @declare(state_name="OldName")
    class NewName:
        holds = (Table(),)

        def __call__(self, ctx):
            pass

        def state_dict(self):
            return 1

    run(NewName(), CkptSaver(policy_for(config("ppo")), "run"))
    saved = load_checkpoint(list_checkpoints(Path("run/checkpoints"))[-1])
    assert {key: saved[key] for key in saved if key.startswith("state.")} == {"state.OldName": 1, "state.visits": 2}


def test_a_field_that_may_be_read_needs_no_writer():
    seen = []
    run(declare(may_read=["train_data"])(lambda ctx: seen.append(ctx.train_data)))
    assert seen == [None]
