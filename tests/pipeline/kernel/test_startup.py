import gc
from pathlib import Path

import pytest

from pipeline import declare
from pipeline.kernel import startup
from tests.support.helpers import python, run


def test_garbage_is_collected_as_usual_once_the_task_runs():
    usual, seen = gc.get_threshold(), []
    startup.begin()
    assert gc.get_threshold() != usual
    run(declare()(lambda ctx: seen.append(gc.get_threshold())))
    assert seen == [usual]


@pytest.mark.long
def test_a_command_does_not_load_jax_for_treevalue_but_may_import_it_later():
    Path("jax.py").write_text("print('loaded')\nraise ImportError")
    script = "from pipeline.kernel import startup; startup.begin()\n"
    script += "import pipeline.data.batch; print('started'); import jax"
    assert python("-c", script).stdout.split() == ["started", "loaded"]
