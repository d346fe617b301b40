"""What each system must provide in its own way. These tests run on all of them."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import pytest

from pipeline.system import portability
from pipeline.system.memory import available_memory
from pipeline.system.processes import ChildProcess
from tests.support.processes import is_alive, wait_until

CHILD = """
import os, signal, subprocess, sys, time
from pathlib import Path
from pipeline.system import portability
from pipeline.system.processes import ChildProcess

def report(text):
    print(text, flush=True)
    for _ in range(600):
        time.sleep(0.1)

def lock():
    with open("locked", "ab") as file, portability.claim_folder(Path()) as is_free:
        report(portability.try_lock(file) and is_free)

def save_on_sigterm(saves):
    if saves:
        signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(7))
    report("ready")

def have_a_grandchild():
    child = ChildProcess(have_a_child, output=1)
    time.sleep(60)

def have_a_child():
    report(f'{os.getpid()} {subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"]).pid}')

def share_a_file():
    with portability.temporary_shared_file(on_disk=False) as path, open(path, "wb", buffering=0) as file:
        file.write(b"rows")
        report(portability.path_to_reopen(file.fileno(), path))
"""


@pytest.fixture
def start(monkeypatch, tmp_path):
    """Return a function that starts one of CHILD's, and gives the process and the line that it reports."""
    Path("child_program.py").write_text(CHILD, encoding="utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    started = []

    def start(name, *arguments):
        reader, writer = os.pipe()
        main = getattr(__import__("child_program"), name)
        started.append(ChildProcess(main, *arguments, output=writer, ignores_sigterm=False))
        os.close(writer)
        with open(reader, encoding="utf-8") as output:
            return started[-1], output.readline().strip()

    yield start
    for each in started:
        each.kill()


def can_lock():
    with open("locked", "ab") as file, portability.claim_folder(Path()) as is_free:
        return portability.try_lock(file), is_free


def test_a_lock_keeps_out_writers_but_not_readers_and_ends_with_its_process(start):
    Path("locked").write_bytes(b"content")
    child, has_lock = start("lock")
    assert (has_lock, can_lock(), Path("locked").read_bytes()) == ("True", (False, False), b"content")
    child.kill()
    assert wait_until(lambda: can_lock() == (True, True), 30)


def test_a_locked_file_is_written_cut_flushed_and_renamed_as_usual():
    with open("partial", "ab", buffering=0) as file:
        file.write(b"one two")
        assert portability.try_lock(file)
        file.truncate(4)
        file.write(b"three")
        portability.sync_file(file.fileno())
    Path("whole").write_bytes(b"old")
    portability.replace_path(Path("partial"), Path("whole"))
    portability.sync_folder(Path())
    assert (Path("whole").read_bytes(), portability.is_own_file(Path("whole"))) == (b"one three", True)


def test_a_child_that_is_asked_to_stop_gets_to_save(start):
    (saving, _), (starting, _) = start("save_on_sigterm", 1), start("save_on_sigterm", 0)
    saving.ask_to_stop()
    starting.ask_to_stop()
    assert saving.popen.wait(30) == 7
    assert starting.popen.wait(30) in (-signal.SIGTERM, 128 + signal.SIGTERM)


@pytest.mark.parametrize("kill", [ChildProcess.kill, lambda child: child.popen.kill()], ids=["by us", "by another"])
def test_a_killed_process_takes_its_descendants_along(start, kill):
    child, line = start("have_a_grandchild")
    descendants = list(map(int, line.split()))
    assert list(map(is_alive, descendants)) == [True, True]
    kill(child)
    assert wait_until(lambda: not any(map(is_alive, descendants)), 30)


def test_a_thread_can_have_the_main_thread_handle_a_signal():
    arrived = []
    with portability.handling_stop_signals(lambda number, frame: arrived.append((number, threading.current_thread()))):
        threading.Thread(target=portability.interrupt_main_thread, args=[signal.SIGTERM]).start()
        wait_until(lambda: arrived, 30)
    assert arrived == [(signal.SIGTERM, threading.main_thread())]


@pytest.mark.skipif(not hasattr(signal, "SIGHUP"), reason="Windows has no SIGHUP")
def test_nohup_keeps_its_effect():
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    with portability.handling_stop_signals(print):
        within = signal.getsignal(signal.SIGHUP), signal.getsignal(signal.SIGTERM)
    signal.signal(signal.SIGHUP, before)
    assert within == (signal.SIG_IGN, print)


@pytest.mark.skipif(not portability.CAN_SHARE_FILES, reason="Windows shares no files")
def test_a_shared_file_lasts_as_long_as_its_owner_and_leaves_nothing_behind(start, monkeypatch):
    (folder := Path("temp").resolve()).mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    child, path = start("share_a_file")
    with portability.temporary_shared_file(on_disk=True):
        assert Path(path).read_bytes() == b"rows"
        child.kill()
    assert (os.path.exists(path), list(folder.iterdir())) == (False, [])


@pytest.mark.parametrize("text", ["runs/a", "my runs/a&b (1)", "it's; 100"])
def test_a_quoted_argument_passes_the_shell_unchanged(text):
    command = " ".join(
        map(portability.quote_for_shell, [sys.executable, "-c", "print(__import__('sys').argv[1])", text])
    )
    assert subprocess.run(command, shell=True, capture_output=True, encoding="utf-8").stdout == f"{text}\n"


def test_some_memory_is_available():
    assert 10**7 < available_memory() < 10**14
