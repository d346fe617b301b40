"""Envs that raise, die, hang or give bad data. The time bounds guard against hangs; none is a speed."""

import os
import signal
import subprocess
import sys
import time
from contextlib import closing
from functools import partial
from itertools import pairwise, product
from pathlib import Path

import numpy as np
import pytest

from middleware import EpisodeCollector, PPOFStepCollector, whole_episodes
from pipeline import load_policy, task
from pipeline.envs import EnvError, ParallelEnvManager, SerialEnvManager
from pipeline.training import train
from tests.support.helpers import ROOT, Scripted, config, long_unless, run
from tests.support.managers import IN_PROCESSES, MANAGERS, lanes
from tests.support.processes import children, is_alive, wait_until
from tests.support.toy_envs import Faulty, Sized, Sleepy

TIMEOUTS = dict(step_timeout=2)


def with_faulty_env_2(length=50, **fault):
    return [partial(Faulty, length=length, env_id=env_id, **(fault if env_id == 2 else {})) for env_id in range(4)]


def collect_until_it_fails(env):
    with pytest.raises(EnvError) as raised:
        run(PPOFStepCollector(0, Scripted(), env, 100), steps=10**6)
    assert env.closed
    return raised.value


@pytest.mark.parametrize("name", MANAGERS)
@pytest.mark.parametrize(("how", "words"), [("nan", r"obs[1] is NaN"), ("inf", "reward is inf"), ("shape", "shape")])
def test_bad_data_is_caught_where_it_enters(name, how, words):
    error = collect_until_it_fails(MANAGERS[name](with_faulty_env_2(length=30, how=how, at=37)))
    assert words in str(error)
    assert "Env 2 failed in step" in str(error)
    if how != "shape" or not name.startswith("vector"):  # There, no steps are counted.
        assert "step 37 of this env (step 7 of its episode)" in str(error)


@pytest.mark.parametrize("kind", ["serial", "parallel", "async", "vector"])
@pytest.mark.parametrize("how", ["nan", "inf"])
@pytest.mark.long
def test_bad_data_leaves_the_last_checkpoint_finite(kind, how):
    env = dict(
        id="tests.support.toy_envs:Faulty-v0", type=kind, num_envs=3, per_env_kwargs=[{}, {}, dict(how=how, at=37)]
    )
    cfg = config("ppo", {"env": env, "policy.collect.n_sample": 30, "checkpoint.every": 1, "max_env_step": 10**6})
    with pytest.raises(EnvError, match=r"Env 2 .*(obs|reward).* step 37"):
        train(cfg)
    assert all(tensor.isfinite().all() for tensor in load_policy(cfg.run_dir).state_dict().values())


FAULTS = [
    *((name, how) for name in IN_PROCESSES for how in ("raise", "exit", "hang")),
    *(
        (name, how)
        for name in ("serial", "async-threading", "vector-next_step")
        for how in ("raise", "sys.exit", "hang")
    ),
    ("async-asyncio", "hang"),
]


@pytest.mark.parametrize(
    ("name", "how", "phase"),
    [
        long_unless(how != "hang" or (phase == "step" and name in ("parallel", "serial")), name, how, phase)
        for (name, how), phase in product(FAULTS, ["constructor", "reset", "step"])
    ],
)
def test_an_env_that_raises_exits_or_hangs_is_named_with_its_phase(name, how, phase):
    before, began = children(), time.monotonic()
    error = collect_until_it_fails(MANAGERS[name](with_faulty_env_2(how=how, phase=phase), **TIMEOUTS))
    assert time.monotonic() - began < 10
    is_whole = name.startswith("vector") and phase == "constructor"
    assert (error.env_id, error.phase) == (None if is_whole else 2, phase)
    assert f"{'The vector env' if is_whole else 'Env 2'} failed in {phase}" in str(error)
    words = {"raise": "on fire", "exit": "exited with code 3", "sys.exit": "SystemExit", "hang": "timed out"}
    assert words[how] in str(error)
    if how == "raise":
        assert "in misbehave" in str(error), "the original traceback"
    assert children() <= before


@pytest.mark.parametrize("how", ["exit", "hang"])
def test_reading_the_spaces_is_guarded_too(how):
    env = ParallelEnvManager([partial(Faulty, how, "constructor")], start_timeout=0.5)
    with pytest.raises(EnvError, match="Env 0 failed in constructor"):
        _ = env.observation_space


RESTARTS = [
    *((name, "raise") for name in MANAGERS),
    *((name, how) for name in IN_PROCESSES for how in ("exit", "hang")),
    *((name, how) for name in ("serial", "async-threading") for how in ("hang", "nan")),
]


def until_env_2_is_back(collector, env):
    """Runs until the rebuilt env has taken some steps."""

    def stop(ctx):
        task.finish = bool(env.restarts) and len(env.get_attr("actions", [2])[0]) > 12

    return run(*collector, stop, steps=10**6)


@pytest.mark.parametrize(
    ("name", "how", "phase", "at"),
    [
        long_unless(phase == "step" and (name == "parallel" or how != "hang"), name, how, phase, at)
        for (name, how), (phase, at) in product(RESTARTS, [("step", 8), ("reset", 2)])
    ],
)
def test_a_restart_cuts_the_episode_at_its_last_good_step(name, how, phase, at, caplog):
    if how == "nan" and phase == "reset":
        how = "sys.exit"
    env = MANAGERS[name](
        with_faulty_env_2(5, how=how, phase=phase, at=at, once="failed"), step_timeout=1, max_restarts=1
    )
    env.set_attr("level", 7)
    levels = []
    seen = until_env_2_is_back(
        [PPOFStepCollector(0, Scripted(), env, 1000), lambda ctx: levels.append(env.get_attr("level"))], env
    )
    assert (dict(env.restarts), levels[-1]) == ({2: 1}, [7] * 4)
    assert caplog.text.count("Env 2 failed") == 1
    for env_id, rows in lanes(seen).items():
        assert all(row.next_obs.tolist() == [env_id, row.obs[1], row.obs[2] + 1] for row in rows)
        for row, following in pairwise(rows):
            goes_on = row.env_data_id == following.env_data_id
            assert following.obs.tolist() == row.next_obs.tolist() if goes_on else following.obs[2] == 0
            assert not (goes_on and row.done)
    if phase == "step" and not name.startswith("async"):
        rows = lanes(seen)[2]
        assert [row.obs[1:].tolist() for row in rows[5:9]] == [[1, 0], [1, 1], [0, 0], [0, 1]]
        assert [(bool(row.truncated), bool(row.terminated)) for row in rows[5:7]] == [(False, False), (True, False)]
    assert {length for ctx in seen for length in ctx.episode_lengths} == {5}, "a cut episode's return is not logged"


@pytest.mark.parametrize("by_steps", [False, True])
def test_a_cut_episode_is_delivered_as_a_truncated_one(by_steps):
    env = SerialEnvManager([partial(Faulty, "raise", at=3, once="failed", length=4)], max_restarts=1)
    cfg = config("dqn", {"policy.collect.n_episode": 1})
    collector = (
        [PPOFStepCollector(0, Scripted(), env, 2), whole_episodes()]
        if by_steps
        else [EpisodeCollector(cfg, Scripted(), env)]
    )
    episodes = [episode for ctx in run(*collector, steps=3) for episode in ctx.episodes]
    assert [episode.truncated.tolist() for episode in episodes[:2]] == [[False, True], [False] * 4]


@pytest.mark.parametrize("name", ["serial", "parallel", "vector-same_step"])
def test_restarts_run_out(name):
    error = collect_until_it_fails(MANAGERS[name](with_faulty_env_2(how="raise", at=2), max_restarts=2))
    assert "used up env.max_restarts=2" in str(error)


@pytest.mark.parametrize("name", IN_PROCESSES)
@pytest.mark.parametrize("calls_first", [False, True])
def test_a_worker_that_is_killed_while_idle_is_replaced(name, calls_first):
    with closing(MANAGERS[name](with_faulty_env_2(), max_restarts=1)) as env:
        before = children()
        env.launch()
        for pid in (killed := children() - before):
            os.kill(pid, signal.SIGKILL)
        if calls_first:
            assert env.get_attr("env_id") == [0, 1, 2, 3]
        stepped, cut = set(), []
        env.on_cut(cut.extend)
        while len(stepped) < 4:
            stepped.update(env.step(np.zeros(len(env.ready_obs), int)).env_id.tolist())
        assert (env.restarts.total(), sorted(cut)) == (len(killed), [0, 1, 2, 3])


def test_a_handled_error_leaves_no_impossible_step():
    def forgive(ctx):
        try:
            yield
        except EnvError:
            ctx.trajectory_end_idx = []

    env = SerialEnvManager(with_faulty_env_2(how="raise", at=2, once="failed"))
    (ctx,) = run(forgive, PPOFStepCollector(0, Scripted(), env, 8), steps=2)
    assert [(row.obs[2], row.next_obs[2], row.truncated) for row in lanes([ctx])[0]] == [
        (0, 1, True),
        (0, 1, False),
        (1, 2, False),
    ]


SCRIPT = """
import sys, time
from functools import partial
from pathlib import Path
from pipeline import load_config, task
from pipeline.envs import AsyncEnvManager, ParallelEnvManager, make_env_manager
from tests.support.toy_envs import Faulty, Reporting

manager, state = sys.argv[1:]
factories = [Reporting, partial(Faulty, "freeze" if state == "frozen" else None, at=3)]
if manager == "vector":
    settings = dict(id="tests.support.toy_envs:Faulty-v0", type="vector", num_envs=2)
    settings["kwargs"] = dict(vectorization_mode="async")
    settings["per_env_kwargs"] = [{}, dict(how="hang", at=30)]
    env = make_env_manager(load_config(dict(env=settings, policy=dict(type="dqn"))))
else:
    env = {"parallel": ParallelEnvManager, "async": AsyncEnvManager}[manager](factories, envs_per_worker=1)

def step(ctx):
    env.step([0] * len(env.ready_obs))
    if ctx.total_step == 20:
        Path("running").touch()
    if state == "error" and Path("go").exists():
        raise KeyError("a middleware failed")

with task.start():
    task.use(step).run()
"""


ENDINGS = [*product(["SIGINT", "SIGTERM", "SIGKILL"], ["running", "frozen"]), (None, "error")]


@pytest.mark.parametrize(
    ("manager", "ending", "state"),
    [
        *(long_unless(state != "running", "parallel", ending, state) for ending, state in ENDINGS),
        *(long_unless(each == ("SIGINT", "running"), "async", *each) for each in ENDINGS),
        ("vector", "SIGKILL", "hanging"),
    ],
)
def test_no_worker_outlives_the_parent(manager, ending, state):
    Path("script.py").write_text(SCRIPT)
    shared_before = set(Path("/dev/shm").iterdir())
    with Path("stderr").open("w") as stderr:
        parent = subprocess.Popen(
            [sys.executable, "script.py", manager, state],
            stderr=stderr,
            env=os.environ | {"PYTHONPATH": str(ROOT)},
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
    try:
        assert wait_until(lambda: list(Path().glob("child-*" if state == "frozen" else "running")), 60)
        pids = [int(pid) for pid in Path(f"/proc/{parent.pid}/task/{parent.pid}/children").read_text().split()]
        pids += [int(path.stem.split("-")[1]) for path in Path().glob("child-*")]
        assert len(pids) == 2 + (state == "frozen")
        assert all(map(is_alive, pids))
        if ending is None:
            Path("go").touch()
        else:  # A terminal sends Ctrl-C to the whole group.
            (os.killpg if ending == "SIGINT" else os.kill)(parent.pid, getattr(signal, ending))
        assert wait_until(lambda: parent.poll() is not None and not any(map(is_alive, pids)), 10)
    finally:
        parent.kill()
        parent.wait()
    assert Path("stderr").read_text().count("Traceback") == (ending in (None, "SIGINT"))
    assert set(Path("/dev/shm").iterdir()) <= shared_before


@pytest.mark.parametrize("name", ["parallel", "async-shm", "async-threading"])
def test_an_env_that_is_lost_in_a_call_is_rebuilt_and_the_call_fails(name):
    with closing(MANAGERS[name](with_faulty_env_2(how="hang", phase="call"), step_timeout=0.5, max_restarts=1)) as env:
        cut = []
        env.on_cut(cut.extend)
        with pytest.raises(EnvError, match="Env 2 failed in call: it timed out"):
            env.call("misbehave", "call")
        assert env.get_attr("t") == [0] * 4
        times = []
        while len(times) < 3:
            timestep = env.step(np.zeros(len(env.ready_obs), int))
            times += timestep.obs[timestep.env_id == 2, 2].tolist()
        assert (times, cut.count(2), dict(env.restarts)) == ([1, 2, 3], 1, {2: 1})


def test_a_call_to_a_vector_env_times_out_and_its_members_are_timed_apart():
    env = MANAGERS["vector-next_step"](with_faulty_env_2(how="hang", phase="call"), step_timeout=0.5)
    with closing(env), pytest.raises(EnvError, match="Env 2 failed in call: it timed out"):
        env.call("misbehave", "call")
    with closing(MANAGERS["vector-next_step"]([partial(Sleepy, 0.25)] * 6, step_timeout=1)) as env:
        assert len(env.step([0] * 6).env_id) == 6


@pytest.mark.parametrize("name", MANAGERS)
def test_a_failed_automatic_reset_is_named_as_a_reset(name):
    error = collect_until_it_fails(MANAGERS[name](with_faulty_env_2(3, how="raise", phase="reset", at=2)))
    assert (error.env_id, error.phase) == (2, "reset")


def test_errors_outside_step_also_close_the_manager():
    env = SerialEnvManager(with_faulty_env_2(how="raise", phase="reset", at=2))
    env.launch()
    with pytest.raises(EnvError):
        env.reset()
    assert env.closed
    env = MANAGERS["async-threading"](with_faulty_env_2(how="raise"))
    env.send([0] * 4)
    with pytest.raises(EnvError):
        env.recv(min_get=4)
    assert env.closed


def test_a_long_reply_that_waits_for_the_learner_is_no_timeout():
    with closing(MANAGERS["async-queue"]([partial(Sized, 200_000)] * 2, step_timeout=0.5)) as env:
        env.send([0, 0])
        time.sleep(1)
        assert [each[-1] for each in env.recv(min_get=2).obs] == [1, 1]


def test_a_long_request_does_not_wait_for_ever_on_a_worker_that_hangs():
    with closing(MANAGERS["async-shm"](with_faulty_env_2(how="hang"), step_timeout=0.5, max_restarts=1)) as env:
        env.send([0], env_ids=[2])
        env.set_attr("level", np.ones(100_000), env_ids=[3])
        assert env.get_attr("level", [3])[0].sum() == 100_000


def test_a_worker_that_is_stopped_between_steps_times_out():
    env, before = ParallelEnvManager([Faulty], step_timeout=0.5), children()
    env.launch()
    (pid,) = children() - before
    time.sleep(0.1)
    os.kill(pid, signal.SIGSTOP)
    with pytest.raises(EnvError, match="Env 0 failed in step: it timed out"):
        env.step([0])
    assert not is_alive(pid)
