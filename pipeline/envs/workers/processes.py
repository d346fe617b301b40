"""Runs envs in worker processes, and replaces the workers that die or hang."""

import os
import subprocess
import time
import weakref
from contextlib import suppress

import cloudpickle
import numpy as np

from pipeline.data import trees
from pipeline.data.spaces import Space
from pipeline.data.trees import Tree
from pipeline.envs.faults import CONSTRUCTOR, STEP, Fault
from pipeline.envs.timeouts import CLOSE_SECONDS, Timeouts
from pipeline.envs.workers.executor import POLL_SECONDS, EnvExecutor, poll_seconds
from pipeline.envs.workers.messages import Arguments, Method, Replies
from pipeline.envs.workers.process_handle import WorkerProcess
from pipeline.envs.workers.process_plan import WorkerPlan
from pipeline.envs.workers.process_protocol import PLAIN_STEPS, STEP_ALL, LazyInfos, decode_replies, pickle_for_worker
from pipeline.envs.workers.shared_memory import StepTables
from pipeline.system.portability import POLL_INPUT, anonymous_file, new_poller


class ProcessExecutor(EnvExecutor):
    """Starts each worker on its first request.

    With `in_lockstep`, a worker answers a step once for all its envs. Otherwise it answers env by env.
    """

    def __init__(self, timeouts: Timeouts, plan: WorkerPlan, *, in_lockstep: bool) -> None:
        self._timeouts, self._plan, self._in_lockstep = timeouts, plan, in_lockstep
        self._workers: dict[int, WorkerProcess] = {}
        self._index_by_descriptor: dict[int, int] = {}
        self._poller = new_poller()
        self._tables_file = anonymous_file()
        self._tables: StepTables | None = None
        self._pickled_layout: bytes | None = None
        self._undelivered: Replies = {}  # The next `wait` returns these.
        self._idle_faults: dict[int, Fault] = {}  # For envs that were lost while idle, the reply to their next request.
        self._next_check = 0.0
        self._finalizer = weakref.finalize(self, _shut_down, self._workers, self._tables_file, os.getpid())

    def share_memory(self, observation_space: Space, action_space: Space) -> None:
        layout = (observation_space, action_space, self._plan.env_num)
        self._tables, self._pickled_layout = StepTables(self._tables_file, *layout), cloudpickle.dumps(layout)
        for worker in self._workers.values():
            worker.send("share_memory", self._pickled_layout)

    def can_step_all(self) -> bool:
        return not self._idle_faults and len(self._workers) == len(self._plan.cpus)

    def step_all(self, action: Tree) -> tuple[Tree, np.ndarray, LazyInfos] | None:
        """Step every env through shared memory, and return the observations, rewards and infos.

        Returns None if an episode ended, something failed or a worker is slow. `wait` then gives the replies.
        """
        assert self._tables is not None
        trees.assign(self._tables.action, ..., action)
        workers = [self._workers[index] for index in range(len(self._workers))]
        for worker in workers:
            worker.channel.send(STEP_ALL)
        answers: list[bytes] = []
        for worker in workers:
            try:
                messages = worker.channel.receive() if worker.channel.has_input(POLL_SECONDS) else []
            except EOFError:
                messages = []
            answers.append(messages[0] if messages else b"")
        if all(answer[:1] == PLAIN_STEPS for answer in answers):
            obs = trees.map_leaves(np.ndarray.copy, self._tables.obs)
            return obs, self._tables.reward.copy(), LazyInfos(answers, self._plan.env_num, self._plan.envs_per_worker)
        for worker, answer in zip(workers, answers, strict=True):
            worker.awaited.update(worker.envs)
            worker.last_message_at = time.monotonic()
            if answer:
                self._undelivered |= self._decode(worker, answer)
        return None

    def send(self, method: Method, arguments: Arguments) -> None:
        by_worker: dict[int, Arguments] = {}
        for env_id, argument in arguments.items():
            if self._idle_faults and (fault := self._idle_faults.pop(env_id, None)) and method != "build":
                self._undelivered[env_id] = fault
                continue
            packed = argument if method == "step" else pickle_for_worker(argument)
            by_worker.setdefault(env_id // self._plan.envs_per_worker, {})[env_id] = packed
        for index, own_arguments in by_worker.items():
            worker = self._workers.get(index) or self._start(index)
            worker.awaited.update(own_arguments)
            if method == "build":
                worker.envs.update(own_arguments)
            if self._in_lockstep or method != "step":
                worker.send(method, own_arguments)
            else:
                for env_id, action in own_arguments.items():
                    worker.send(method, {env_id: action})

    def wait(self, timeout: float | None) -> Replies:
        replies, self._undelivered = self._undelivered, {}
        for worker in self._workers.values():
            if worker.channel.unsent:
                timeout = 0.001
                if worker.channel.flush():
                    worker.last_message_at = time.monotonic()
        for descriptor, _ in self._poller.poll(0 if replies else 1000 * poll_seconds(timeout)):
            replies |= self._receive(self._index_by_descriptor[descriptor])
        if (now := time.monotonic()) >= self._next_check:
            self._next_check = now + POLL_SECONDS
            for index, worker in list(self._workers.items()):
                if worker.child.popen.poll() is not None:  # A child that it forked may hold its pipe open.
                    replies |= self._remove(index, None)
                elif fault := worker.fault_if_overdue(self._timeouts):
                    replies |= self._remove(index, fault)
        return replies

    def close(self) -> None:
        self._finalizer()
        self._tables = None

    def _start(self, index: int) -> WorkerProcess:
        worker = WorkerProcess(index * self._plan.envs_per_worker, self._tables_file, self._plan.cpus[index])
        self._workers[index], self._index_by_descriptor[worker.channel.read_from] = worker, index
        self._poller.register(worker.channel.read_from, POLL_INPUT)
        if self._plan.init_fn is not None:
            worker.send("init", pickle_for_worker(self._plan.init_fn))
        if self._pickled_layout is not None:
            worker.send("share_memory", self._pickled_layout)
        return worker

    def _receive(self, index: int) -> Replies:
        worker = self._workers[index]
        try:
            messages = worker.channel.receive()
        except EOFError:
            return self._remove(index, None)
        worker.last_message_at = time.monotonic()
        replies: Replies = {}
        for message in messages:
            replies |= self._decode(worker, message)
        return replies

    def _decode(self, worker: WorkerProcess, message: bytes) -> Replies:
        replies = decode_replies(message, worker.envs, self._tables)
        worker.awaited.difference_update(replies)
        return replies

    def _remove(self, index: int, fault: Fault | None) -> Replies:
        """Kill a worker that is overdue with this `fault`, or clear away one that died, and answer for its envs."""
        worker = self._workers.pop(index)
        activity = worker.activity.read()
        self._poller.unregister(worker.channel.read_from)
        if fault is None:
            with suppress(subprocess.TimeoutExpired):
                worker.child.popen.wait(1.0)
        worker.kill()
        culprit = activity.env_id if activity and activity.env_id in worker.envs else min(worker.awaited or worker.envs)
        if fault is None:
            phase = activity.phase if activity else STEP
            fault = Fault(phase, f"its worker process {worker.describe_exit()}", env_is_lost=True)
        bystander = Fault(
            CONSTRUCTOR, f"its worker was lost with env {culprit}, which failed in {fault.phase}", costs_restart=False
        )
        faults = {env_id: fault if env_id == culprit else bystander for env_id in worker.envs}
        self._idle_faults |= {env_id: each for env_id, each in faults.items() if env_id not in worker.awaited}
        return {env_id: faults[env_id] for env_id in worker.awaited}


def _shut_down(workers: dict[int, WorkerProcess], tables_file: int, owner_pid: int) -> None:
    """Let the envs close, and kill whatever is left after a short while. A forked child leaves the workers alone."""
    if os.getpid() != owner_pid:
        return
    try:
        for worker in workers.values():
            worker.send("quit")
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
        os.close(tables_file)
