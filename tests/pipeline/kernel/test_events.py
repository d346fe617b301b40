import threading

import pytest

from pipeline import task


def test_listeners_get_events_in_order_before_the_block_ends():
    heard = []
    with task.start():
        task.on("tick", lambda number, unit: heard.append((number, unit)))
        task.once("tick", lambda number, unit: heard.append("once"))
        for number in range(3):
            task.emit("tick", number, unit="s")
        task.emit("tick", 9, unit="s", only_remote=True)
    assert heard == [(0, "s"), "once", (1, "s"), (2, "s")]


def test_emit_does_not_wait_for_its_listeners():
    release, released = threading.Event(), []
    with task.start():
        task.on("slow", lambda: released.append(release.wait(10)))
        task.emit("slow")
        release.set()
    assert released == [True]


def test_off_takes_a_glob_and_an_optional_listener():
    first, second = [], []
    with task.start():
        for event in ("a.x", "a.y", "b"):
            task.on(event, first.append)
            task.on(event, second.append)
        task.off("a.*", first.append)
        task.off("b")
        for event in ("a.x", "a.y", "b"):
            task.emit(event, event)
    assert (first, second) == ([], ["a.x", "a.y"])


def test_wait_for_returns_a_later_event_and_replays_none():
    with task.start():
        task.emit("ping", "early")
        assert task.wait_for("ping", timeout=0.01) is None
        with pytest.raises(TimeoutError, match="ping"):
            task.wait_for("ping", timeout=0.01, ignore_timeout_exception=False)
        done = threading.Event()

        def keep_pinging():
            while not done.wait(0.01):
                task.emit("ping", 1, key=2)

        thread = threading.Thread(target=keep_pinging)
        thread.start()
        try:
            assert task.wait_for("ping", timeout=10) == ((1,), {"key": 2})
        finally:
            done.set()
            thread.join()


@pytest.mark.parametrize("max_step", [1, 10_000_000])
def test_a_listener_that_raises_fails_the_run(max_step):
    with task.start():
        task.on("bad", lambda: 1 / 0)
        task.use(lambda ctx: ctx.total_step or task.emit("bad"))
        with pytest.raises(ZeroDivisionError):
            task.run(max_step)
        assert task.ctx.total_step < 9_999_999
