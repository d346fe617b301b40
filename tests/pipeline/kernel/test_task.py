import threading

import pytest

from pipeline import Context, OfflineRLContext, OnlineRLContext, Role, Task, UsageError, current_task, task


def onion(log, name):
    def middleware(ctx):
        log.append(f"{name}>")
        try:
            yield
        except KeyError:
            log.append(f"{name}!")
            raise
        log.append(f"<{name}")

    return middleware


def fail(ctx):
    raise KeyError("boom")


class Resource:
    def __init__(self, log, name, fails=False):
        self.log, self.name, self.fails = log, name, fails

    def on_start(self, ctx):
        self.log.append(f"start {self.name}")

    def __call__(self, ctx):
        pass

    def on_iteration_end(self, ctx):
        self.log.append(f"end {self.name}")

    def on_finish(self, ctx):
        self.log.append(f"finish {self.name}")

    def close(self):
        self.log.append(f"close {self.name}")
        if self.fails:
            raise OSError("stuck")


def test_second_halves_run_in_reverse():
    log = []
    with task.start():
        task.use(onion(log, "a")).use(lambda ctx: log.append("plain")).use(onion(log, "b")).run(2)
    assert log == ["a>", "plain", "b>", "<b", "<a"] * 2


def test_code_after_a_second_yield_never_runs_but_its_finally_does():
    log = []

    def twice(ctx):
        try:
            yield
            yield
            log.append("too far")
        finally:
            log.append("finally")

    with task.start():
        task.use(twice).run(1)
    assert log == ["finally"]


@pytest.mark.parametrize("group", [lambda *fns: fns, lambda *fns: [task.serial(*fns)]])
def test_an_error_travels_outward_through_the_yields(group):
    log = []
    with task.start():
        for middleware in [onion(log, "a"), *group(onion(log, "b"), fail, onion(log, "never"))]:
            task.use(middleware)
        with pytest.raises(KeyError, match="boom"):
            task.run()
    assert log == ["a>", "b>", "b!", "a!"]


def test_a_generator_can_handle_an_error_and_the_loop_goes_on():
    log = []

    def forgive(ctx):
        try:
            yield
        except KeyError:
            log.append("handled")

    with task.start():
        task.use(onion(log, "a")).use(forgive).use(fail).run(2)
    assert log == ["a>", "handled", "<a"] * 2


def test_an_error_in_a_second_half_reaches_the_earlier_ones():
    log = []

    def fail_late(ctx):
        yield
        fail(ctx)

    with task.start(), pytest.raises(KeyError):
        task.use(onion(log, "a")).use(fail_late).use(onion(log, "b")).run()
    assert log == ["a>", "b>", "<b", "a!"]


def test_finish_lets_the_iteration_complete():
    seen = []

    def stop(ctx):
        task.finish = ctx.total_step == 2

    with task.start():
        task.use(stop).use(lambda ctx: seen.append(ctx.total_step)).run()
    assert seen == [0, 1, 2]
    assert task.ctx.total_step == 2


def test_middleware_see_the_finish_that_max_step_causes_and_a_second_run_goes_on():
    seen = []
    with task.start():
        task.use(lambda ctx: seen.append((ctx.total_step, task.finish)))
        task.run(2)
        task.run(2)
    assert seen == [(0, False), (1, True), (2, False), (3, True)]


def test_keep_lasts_for_the_run_and_other_fields_are_fresh():
    seen = []

    def remember(ctx):
        seen.append(
            (getattr(ctx, "kept_field", None), getattr(ctx, "other", None), ctx.env_step, ctx.collect_kwargs.copy())
        )
        if ctx.total_step == 0:
            ctx.kept_field, ctx.other, ctx.env_step, ctx.collect_kwargs["x"] = "k", "o", 7, 1
            ctx.keep("kept_field")

    with task.start(ctx=OnlineRLContext()):
        task.use(remember).run(4)
    assert seen == [(None, None, 0, {})] + [("k", None, 7, {})] * 3
    assert "kept_field" not in OnlineRLContext().kept


def test_the_offline_context_keeps_its_epoch():
    fresh = OfflineRLContext(train_epoch=3, train_iter=5, train_data="batch").renew()
    assert (fresh.total_step, fresh.train_epoch, fresh.train_iter, fresh.train_data) == (1, 3, 5, None)


def test_a_wrapper_sees_both_halves_of_past_and_future_middleware():
    log = []

    def wrapper(fn):
        def wrapped(ctx):
            log.append("[")
            yield from fn(ctx)
            log.append("]")

        return wrapped

    with task.start():
        task.use(onion(log, "a")).use_wrapper(wrapper).use(onion(log, "b")).run(1)
    assert log == ["[", "a>", "[", "b>", "<b", "]", "<a", "]"]


def test_wrap_finishes_now_or_with_the_iteration():
    log = []
    with task.start():
        now, later, plain = task.wrap(onion(log, "now")), task.wrap(onion(log, "later")), task.wrap(lambda ctx: None)

        def outer(ctx):
            backward = now(ctx)
            later(ctx)
            backward()
            backward()
            plain(ctx)()

        task.use(outer).use(onion(log, "next")).run(1)
    assert log == ["now>", "later>", "<now", "next>", "<next", "<later"]


def test_serial_is_itself_a_generator_middleware():
    log = []
    with task.start():
        task.use(task.serial(onion(log, "a"), onion(log, "b"))).use(onion(log, "c")).run(1)
    assert log == ["a>", "b>", "c>", "<c", "<b", "<a"]


@pytest.mark.parametrize("async_mode", [False, True])
def test_parallel_and_async_mode_run_first_halves_at_once(async_mode):
    barrier, log = threading.Barrier(2, timeout=10), []

    def meet(ctx):
        barrier.wait()
        assert current_task() is own
        yield
        log.append("back")

    with Task().start(async_mode=async_mode) as own:
        for middleware in [meet, meet] if async_mode else [own.parallel(meet, meet)]:
            own.use(middleware)
        own.run(2)
        assert own.match_labels("async") == async_mode
    assert log == ["back"] * 4
    assert not [thread for thread in threading.enumerate() if thread.name.startswith(("rlpipe-a", "rlpipe-p"))]


def test_an_error_on_a_thread_reaches_the_waiting_generators():
    log = []
    with task.start(), pytest.raises(KeyError):
        task.use(task.parallel(fail, onion(log, "a"))).run()
    assert log == ["a>", "a!"]


def test_a_lock_is_held_in_each_half_but_not_between():
    lock, held = threading.Lock(), []

    def guarded(ctx):
        held.append(lock.locked())
        yield
        held.append(lock.locked())

    with task.start():
        task.use(guarded, lock=lock).use(lambda ctx: held.append(lock.locked())).run(1)
    assert held == [True, False, True]


def test_hooks_run_in_order_and_close_in_reverse():
    log = []
    with task.start():
        task.use(onion(log, "x")).use(Resource(log, "a")).use(task.serial(Resource(log, "b"))).run(2)
    assert log == [
        "start a",
        "start b",
        *["x>", "<x", "end a", "end b"] * 2,
        "finish a",
        "finish b",
        "close b",
        "close a",
    ]


def test_everything_is_closed_after_an_error_even_if_one_close_fails():
    log = []
    with pytest.raises(OSError, match="stuck") as raised, task.start():
        task.use(Resource(log, "a")).use(Resource(log, "b", fails=True)).use(fail).run()
    assert log == ["start a", "start b", "close b", "close a"]
    assert isinstance(raised.value.__context__, KeyError)
    assert not task.running


def test_roles_labels_and_the_inactive_router():
    with task.start(labels=["gpu.0"]):
        assert (task.router.is_active, task.router.node_id) == (False, 0)
        assert task.has_role(task.role.LEARNER)
        task.add_role(Role.COLLECTOR)
        assert [task.has_role(role) for role in (Role.COLLECTOR, Role.LEARNER, Role.ALL)] == [True, False, True]
        assert task.match_labels("gpu.*")
        assert task.match_labels(["nothing", "stand*"])
        assert not task.match_labels("node.*")
        assert task.use(task.void()).middleware == []
    with task.start():
        assert task.has_role(Role.LEARNER)
        assert type(task.ctx) is Context


def test_misuse_is_explained():
    with pytest.raises(UsageError, match=r"with task\.start"):
        task.use(print)
    with pytest.raises(TypeError, match=r"OnlineRLContext\(\)"):
        task.start(ctx=OnlineRLContext)
    with task.start():
        with pytest.raises(UsageError, match="already started"):
            task.start()
        with pytest.raises(TypeError, match="callable"):
            task.use(3)
        with pytest.raises(TypeError, match="Pass an instance"):
            task.use(Resource)
