import gc

from pipeline import declare, startup
from tests.helpers import run


def test_garbage_is_collected_as_usual_once_the_task_runs():
    usual, seen = gc.get_threshold(), []
    startup.begin()
    assert gc.get_threshold() != usual
    run(declare()(lambda ctx: seen.append(gc.get_threshold())))
    assert seen == [usual]
