"""The kernels on disk."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest

from pipeline import UsageError
from pipeline.fused.codegen import native
from pipeline.fused.function import FusedFunction
from tests.support.fusing import normal
from tests.support.helpers import ROOT

LOADED = []  # What was loaded must outlive the functions that point to it.
PROGRAM = """
import numpy as np, torch
from pipeline.fused.function import FusedFunction
x = np.random.default_rng(0).standard_normal((40, 40), np.float32)
print(FusedFunction(lambda x: (x @ x.t()).tanh().log_softmax(1).sum())(x).hex())
"""


@pytest.fixture
def compiled(monkeypatch):
    """Return a function that runs a step as a new process would, and gives its result and how many kernels it built."""
    monkeypatch.setenv("RLPIPE_CACHE_DIR", str(Path("cache").resolve()))
    built, build = [], native._compiled
    monkeypatch.setattr(native, "_compiled", lambda *args: built.append(args) or build(*args))
    loaders = {name: getattr(native, name).__wrapped__ for name in ("_engine", "_method")}

    def run():
        for name, loader in loaders.items():
            monkeypatch.setattr(native, name, functools.cache(loader))
            LOADED.append(getattr(native, name))
        monkeypatch.setattr(native, "_addresses", {})
        built.clear()
        return FusedFunction(lambda x: (x @ x.t()).tanh().sum())(normal(40, 40)), len(built)

    return run


def files():
    return sorted(Path("cache/kernels").iterdir())


def test_a_warm_cache_compiles_nothing_and_gives_the_same_bits(compiled):
    result, kernels = compiled()
    assert len(files()) == kernels > 0
    assert compiled() == (result, 0)


@pytest.mark.parametrize(
    "damage", [lambda code: b"", lambda code: code[:-9], lambda code: code[:99] + b"?" + code[100:]]
)
def test_a_damaged_file_is_replaced(compiled, damage):
    result, kernels = compiled()
    for each in files():
        each.write_bytes(damage(each.read_bytes()))
        each.chmod(0o444)
    assert [compiled(), compiled()] == [(result, kernels), (result, 0)]


def test_kernels_for_another_cpu_are_not_used_even_under_our_names(compiled, monkeypatch):
    result, kernels = compiled()
    ours = files()
    monkeypatch.setenv("RLPIPE_CPU", "generic")
    assert compiled() == (pytest.approx(result, rel=1e-4), len(files()) - kernels)
    foreign = next(each for each in files() if each not in ours)
    for each in ours:
        each.write_bytes(foreign.read_bytes())
    monkeypatch.delenv("RLPIPE_CPU")
    assert compiled() == (result, kernels)


def test_a_cache_that_cannot_be_written_costs_only_time(compiled):
    Path("cache").write_text("a file")
    assert compiled() == compiled()


def test_an_unknown_cpu_is_refused(compiled, monkeypatch):
    monkeypatch.setenv("RLPIPE_CPU", "z80")
    with pytest.raises(UsageError, match="RLPIPE_CPU is 'z80'"):
        compiled()


@pytest.mark.long
def test_processes_fill_one_cache_at_once():
    env = os.environ | {"RLPIPE_CACHE_DIR": str(Path("cache").resolve()), "PYTHONPATH": str(ROOT)}
    runs = [subprocess.Popen([sys.executable, "-c", PROGRAM], env=env, stdout=subprocess.PIPE) for _ in range(4)]
    results = {each.communicate()[0] for each in runs}
    written = [each.stat().st_mtime_ns for each in files()]
    assert results == {subprocess.check_output([sys.executable, "-c", PROGRAM], env=env)}
    assert [each.stat().st_mtime_ns for each in files()] == written
    assert not any(each.suffix for each in files())
