"""Worker processes, each with some of the envs."""

import os
import pickle
import select
import signal
import subprocess
import time
import warnings
import weakref
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import cloudpickle
import numpy as np

from pipeline.data import trees
from pipeline.data.spaces import Space
from pipeline.envs.faults import CALL, CLOSE_SECONDS, CONSTRUCTOR, IMPORT, STEP, Fault, Limits
from pipeline.envs.workers import process_main
from pipeline.envs.workers.channel import PLAIN, STEP_ALL, Channel, dumps
from pipeline.envs.workers.executor import Backend, overdue, slice_of_wait
from pipeline.envs.workers.service import Replies
from pipeline.envs.workers.shared_memory import Activity, StepTables
from pipeline.kernel.errors import ConfigError, UsageError
from pipeline.system.memory_files import anonymous_file
from pipeline.system.processes import ChildProcess

Affinity = Sequence[Collection[int]] | Callable[[int], Collection[int]]
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


@dataclass
class WorkerPlan:
    """Which envs share a process, and how each process starts."""

    env_num: int
    envs_per_worker: int
    worker_affinity: Affinity | None = None
    init_fn: Callable[[], Any] | None = None

    def __post_init__(self) -> None:
        if os.name != "posix":
            raise ConfigError(
                "env.type: worker processes need Linux or macOS. Use serial, vector, or async with threads."
            )
        if self.envs_per_worker < 1:
            raise ConfigError(f"env.envs_per_worker: got {self.envs_per_worker}, but it must be at least 1.")
        workers = -(-self.env_num // self.envs_per_worker)
        self.cpus: list[Collection[int]] = [()] * workers
        if (affinity := self.worker_affinity) is None:
            return
        if not hasattr(os, "sched_setaffinity"):
            raise ConfigError("env.worker_affinity: this needs Linux. Leave it out.")
        self.cpus = [affinity(index) for index in range(workers)] if callable(affinity) else list(affinity)
        if len(self.cpus) != workers:
            raise ConfigError(
                f"env.worker_affinity: got {len(self.cpus)} sets of CPUs for {workers} workers. Give one set for "
                "each worker, or change env.envs_per_worker."
            )
        allowed = os.sched_getaffinity(0)
        for cpus in self.cpus:
            if not (isinstance(cpus, Collection) and cpus and allowed.issuperset(cpus)):
                raise ConfigError(
                    f"env.worker_affinity: got {cpus}, but each entry lists some of the CPUs {sorted(allowed)}."
                )


class _Process:
    def __init__(self, first_env: int, memory: int, cpus: Collection[int]) -> None:
        (their_requests, requests), (replies, their_replies) = os.pipe(), os.pipe()
        activity_file = anonymous_file(Activity.SIZE)
        self.channel = Channel(replies, requests)
        os.set_blocking(requests, False)  # A worker that hangs must not hold up the clock that would end it.
        self.active_at = time.monotonic()
        self.activity = Activity(activity_file)
        self.activity.report(first_env, IMPORT)
        self.envs: set[int] = set()  # Those that were built in it.
        self.awaited: set[int] = set()
        theirs = (their_requests, their_replies, activity_file)
        try:
            self.child = ChildProcess(
                process_main.main,
                *theirs,
                memory,
                *map(int, cpus),
                descriptors=(*theirs, memory),
                default_variables=dict.fromkeys(_THREAD_VARIABLES, "1"),  # The workers are the parallelism.
            )
        finally:
            for descriptor in theirs:
                os.close(descriptor)

    def send(self, message: Any) -> None:
        self.channel.send(dumps(message))
        self.active_at = time.monotonic()

    def overdue(self, limits: Limits) -> Fault | None:
        if not self.awaited:
            return None
        if activity := self.activity.read():
            return overdue(limits, *activity[1:])
        # It owes a reply and is not at work on it: it was stopped, or a thread of an env holds the GIL.
        return overdue(limits, STEP, max(self.active_at, self.activity.changed_at))

    def kill(self) -> None:
        """End it together with any process that its envs started."""
        self.child.kill()
        self.channel.close()


class ProcessBackend(Backend):
    """With `in_lockstep`, a worker answers a step once for all its envs; without, env by env."""

    def __init__(self, limits: Limits, plan: WorkerPlan, *, in_lockstep: bool) -> None:
        self._limits, self._plan, self._in_lockstep = limits, plan, in_lockstep
        self._workers: dict[int, _Process] = {}
        self._by_descriptor: dict[int, int] = {}
        self._poller = select.poll()
        self._memory = anonymous_file()
        self._tables: StepTables | None = None
        self._layout: bytes | None = None
        self._early: Replies = []
        self._lost: dict[int, Fault] = {}  # Envs that went down while idle, and have yet to be told.
        self._next_check = 0.0
        self._finalizer = weakref.finalize(self, _shut_down, self._workers, self._memory, os.getpid())

    def share(self, observation_space: Space, action_space: Space) -> None:
        layout = (observation_space, action_space, self._plan.env_num)
        self._tables, self._layout = StepTables(self._memory, *layout), cloudpickle.dumps(layout)
        for worker in self._workers.values():
            worker.send(("share", self._layout))

    def can_step_all(self) -> bool:
        return not self._lost and len(self._workers) == len(self._plan.cpus)

    def step_all(self, action: trees.Tree) -> tuple[trees.Tree, np.ndarray, Sequence[Any]] | None:
        """Step every env, by the quickest route. Returns the observations, rewards and infos; or None if an
        episode ended, something failed or a worker is slow, and `wait` then gives the replies."""
        assert self._tables is not None
        trees.assign(self._tables.action, ..., action)
        workers = [self._workers[index] for index in range(len(self._workers))]
        for worker in workers:
            worker.channel.send(STEP_ALL)
        answers: list[bytes] = []
        for worker in workers:
            try:
                messages = worker.channel.receive() if worker.channel.has_input(slice_of_wait(None)) else []
            except EOFError:
                messages = []
            answers.append(messages[0] if messages else b"")
        if all(answer[:1] == PLAIN for answer in answers):
            obs = trees.map_leaves(np.ndarray.copy, self._tables.obs)
            return obs, self._tables.reward.copy(), _PackedInfos(answers, self._plan)
        for worker, answer in zip(workers, answers, strict=True):
            worker.awaited.update(worker.envs)
            worker.active_at = time.monotonic()
            self._early += self._decode(worker, answer) if answer else []
        return None

    def send(self, method: str, arguments: dict[int, Any]) -> None:
        requests: dict[int, dict[int, Any]] = {}
        for env_id, argument in arguments.items():
            if self._lost and (fault := self._lost.pop(env_id, None)) and method != "build":
                self._early.append((env_id, fault))
                continue
            # Unpickling may import the user's modules, so the worker does it where it can be timed and can fail.
            packed = argument if method == "step" else _pickled(argument)
            requests.setdefault(env_id // self._plan.envs_per_worker, {})[env_id] = packed
        for index, request in requests.items():
            worker = self._workers.get(index) or self._start(index)
            worker.awaited.update(request)
            if method == "build":
                worker.envs.update(request)
            if self._in_lockstep or method != "step":
                worker.send((method, request))
            else:
                for env_id, action in request.items():
                    worker.send((method, {env_id: action}))

    def wait(self, timeout: float | None) -> Replies:
        replies, self._early = self._early, []
        for worker in self._workers.values():
            if worker.channel.unsent:
                timeout = 0.001
                if worker.channel.flush():
                    worker.active_at = time.monotonic()
        for descriptor, _ in self._poller.poll(0 if replies else 1000 * slice_of_wait(timeout)):
            replies += self._receive(self._by_descriptor[descriptor])
        if (now := time.monotonic()) >= self._next_check:
            self._next_check = now + slice_of_wait(None)
            for index, worker in list(self._workers.items()):
                if worker.child.popen.poll() is not None:  # A child that it forked may hold its pipe open.
                    replies += self._bury(index, None)
                elif fault := worker.overdue(self._limits):
                    replies += self._bury(index, fault)
        return replies

    def close(self) -> None:
        self._finalizer()
        self._tables = None

    def _start(self, index: int) -> _Process:
        worker = _Process(index * self._plan.envs_per_worker, self._memory, self._plan.cpus[index])
        self._workers[index], self._by_descriptor[worker.channel.read_from] = worker, index
        self._poller.register(worker.channel.read_from, select.POLLIN)
        if self._plan.init_fn is not None:
            worker.send(("init", _pickled(self._plan.init_fn)))
        if self._layout is not None:
            worker.send(("share", self._layout))
        return worker

    def _receive(self, index: int) -> Replies:
        worker = self._workers[index]
        try:
            messages = worker.channel.receive()
        except EOFError:
            return self._bury(index, None)
        worker.active_at = time.monotonic()
        return [reply for message in messages for reply in self._decode(worker, message)]

    def _decode(self, worker: _Process, message: bytes) -> Replies:
        if message[:1] == PLAIN and self._tables is not None:
            steps = [
                (env_id, (None, self._tables.reward[env_id], False, False, None)) for env_id in sorted(worker.envs)
            ]
            replies = self._outcomes(steps, message[1:])
        else:
            kind, content = pickle.loads(message)
            replies = (
                self._outcomes(*content) if kind == STEP else [(env_id, _unpickled(each)) for env_id, each in content]
            )
        worker.awaited.difference_update(env_id for env_id, _ in replies)
        return replies

    def _outcomes(self, steps: Replies, packed_infos: bytes) -> Replies:
        outcomes = []
        for (env_id, step), info in zip(steps, _unpacked_infos(packed_infos, len(steps)), strict=True):
            if type(step) is not Fault:
                obs, reward, terminated, truncated, ending = step
                obs = obs if self._tables is None else self._tables.copy_obs(env_id)
                step = (obs, reward, terminated, truncated, info, ending)
            outcomes.append((env_id, step))
        return outcomes

    def _bury(self, index: int, fault: Fault | None) -> Replies:
        """Kill a worker that is overdue, or clear away one that died. Its other envs are innocent."""
        worker = self._workers.pop(index)
        activity = worker.activity.read()
        self._poller.unregister(worker.channel.read_from)
        if fault is None:
            with suppress(subprocess.TimeoutExpired):
                worker.child.popen.wait(1.0)
        worker.kill()
        culprit = activity[0] if activity and activity[0] in worker.envs else min(worker.awaited or worker.envs)
        if fault is None:
            code = worker.child.popen.returncode
            how = (
                f"was killed by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with code {code}"
            )
            fault = Fault(activity[1] if activity else STEP, f"its worker process {how}", lost=True)
        bystander = Fault(
            CONSTRUCTOR, f"its worker was lost with env {culprit}, which failed in {fault.phase}", innocent=True
        )
        faults = {env_id: fault if env_id == culprit else bystander for env_id in worker.envs}
        self._lost |= {env_id: each for env_id, each in faults.items() if env_id not in worker.awaited}
        return [(env_id, faults[env_id]) for env_id in worker.awaited]


def _shut_down(workers: dict[int, _Process], memory: int, owner: int) -> None:
    """Let the envs close, and kill whatever is left after a short while."""
    if os.getpid() != owner:
        return
    try:
        for worker in workers.values():
            worker.send(("quit", None))
        deadline = time.monotonic() + CLOSE_SECONDS
        for worker in workers.values():
            # Read until its pipe closes, or it might block on a large reply that no one takes.
            with suppress(EOFError):
                while (left := deadline - time.monotonic()) > 0 and worker.channel.has_input(left):
                    worker.channel.receive()
    finally:
        for worker in workers.values():
            worker.kill()
        workers.clear()
        os.close(memory)


class _PackedInfos(Sequence[Any]):
    """Unpickled only if someone looks."""

    def __init__(self, answers: list[bytes], plan: WorkerPlan) -> None:
        self._answers, self._plan = answers, plan

    def __len__(self) -> int:
        return self._plan.env_num

    def __getitem__(self, row: Any) -> Any:
        return self._infos[row]

    @cached_property
    def _infos(self) -> list[Any]:
        infos = [info for answer in self._answers for info in _unpacked_infos(answer[1:], self._plan.envs_per_worker)]
        return infos[: len(self)]


def _unpacked_infos(payload: bytes, count: int) -> list[Any]:
    infos = _unpickled(payload)
    if type(infos) is Fault:
        warnings.warn(f"A step's info was dropped: {infos.problem}", stacklevel=1)
        return [{} for _ in range(count)]
    return list(infos)


def _pickled(value: Any) -> bytes:
    try:
        return bytes(cloudpickle.dumps(value))
    except Exception as error:
        raise UsageError(
            f"{value!r} can't be sent to a worker process: {error}. Create such objects inside the factory or the env."
        ) from error


def _unpickled(payload: bytes) -> Any:
    try:
        return pickle.loads(payload)
    except Exception as error:
        return Fault(CALL, f"its result can't be read outside the worker: {error!r}")
