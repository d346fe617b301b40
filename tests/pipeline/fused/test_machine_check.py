"""The compiler on machines other than the one that these tests run on."""

from pathlib import Path

import llvmlite.binding as llvm

from pipeline.fused import self_test
from pipeline.fused.function import FusedFunction
from pipeline.fused.machine_check import why_machine_is_unfit
from tests.support.fusing import normal


def test_the_self_test_passes_here(monkeypatch, capsys):
    monkeypatch.setenv("RLPIPE_SELF_TEST", "0")
    self_test.main()
    assert "works" in capsys.readouterr().out


def test_where_the_self_test_crashes_steps_run_eagerly_and_say_why(monkeypatch, request):
    Path("sitecustomize.py").write_text("import os; os._exit(139)")
    monkeypatch.syspath_prepend(Path().resolve())
    monkeypatch.setenv("RLPIPE_CACHE_DIR", "cache")
    monkeypatch.setenv("RLPIPE_SELF_TEST", "1")
    why_machine_is_unfit.cache_clear()
    request.addfinalizer(why_machine_is_unfit.cache_clear)
    step, x = FusedFunction(lambda x: 2 * x), normal(3)
    assert (step(x).tolist(), step.is_settled()) == ((2 * x).tolist(), True)
    assert f"fails its self-test on {llvm.get_process_triple()}" in step.reason
    assert not Path("cache").exists()  # So that it is tried again.
