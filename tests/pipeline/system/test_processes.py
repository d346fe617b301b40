"""Child processes get what they are given, and never outlive their parent."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from pipeline.system.processes import ChildProcess
from tests.support.processes import is_alive, wait_until

CHILD = """
import os, subprocess, sys, time

def echo(descriptor, text):
    os.write(descriptor, f"{text} {os.environ['SET']} {os.environ['UNSET']}".encode())

def linger():
    print(os.getpid(), subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"]).pid)
    time.sleep(60)
"""


@pytest.fixture
def child(monkeypatch, tmp_path):
    Path("child_program.py").write_text(CHILD)
    monkeypatch.syspath_prepend(tmp_path)
    yield __import__("child_program")
    del sys.modules["child_program"]


def test_a_child_gets_its_arguments_descriptors_and_default_variables(child, monkeypatch):
    monkeypatch.setenv("SET", "mine")
    reader, writer = os.pipe()
    variables = {"SET": "default", "UNSET": "default"}
    process = ChildProcess(child.echo, writer, "é 'x'", descriptors=[writer], default_variables=variables)
    os.close(writer)
    with open(reader, encoding="utf-8") as output:
        assert (output.read(), process.popen.wait(60)) == ("é 'x' mine default", 0)
    process.kill()


@pytest.mark.parametrize(("ignores_sigterm", "code"), [(True, -signal.SIGKILL), (False, -signal.SIGTERM)])
def test_kill_ends_the_child_and_its_children_and_sigterm_only_if_asked(child, ignores_sigterm, code):
    reader, writer = os.pipe()
    process = ChildProcess(child.linger, output=writer, ignores_sigterm=ignores_sigterm)
    os.close(writer)
    with open(reader) as output:
        pids = list(map(int, output.readline().split()))
    process.popen.terminate()
    wait_until(lambda: process.popen.poll() is not None, 0.3 if ignores_sigterm else 30)
    process.kill()
    process.kill()
    assert (len(pids), process.popen.returncode) == (2, code)
    assert wait_until(lambda: not any(map(is_alive, pids)), 30)


def test_a_killed_parent_takes_its_child_and_grandchild_along(child):
    script = "import child_program, time; from pipeline.system.processes import ChildProcess\n"
    script += "child = ChildProcess(child_program.linger, output=1); time.sleep(60)"
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        pids = list(map(int, parent.stdout.readline().split()))
        parent.kill()
    assert len(pids) == 2
    assert wait_until(lambda: not any(map(is_alive, pids)), 30)
