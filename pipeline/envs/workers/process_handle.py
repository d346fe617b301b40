"""The manager's end of one worker process: starts it, sends to it, and tells whether it is overdue."""

import os
import time
from collections.abc import Collection

from pipeline.envs.faults import IMPORT, STEP, Fault
from pipeline.envs.timeouts import Timeouts
from pipeline.envs.workers import process_main
from pipeline.envs.workers.channel import Channel
from pipeline.envs.workers.process_protocol import Command, encode_request
from pipeline.envs.workers.shared_memory import SharedActivity
from pipeline.system.portability import anonymous_file, describe_exit, set_nonblocking
from pipeline.system.processes import ChildProcess

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


class WorkerProcess:
    def __init__(self, first_env: int, tables_file: int, cpus: Collection[int]) -> None:
        (their_requests, requests), (replies, their_replies) = os.pipe(), os.pipe()
        activity_file = anonymous_file(SharedActivity.SIZE)
        self.channel = Channel(replies, requests)
        set_nonblocking(requests)  # A write to a worker that hangs must not keep the manager from timing it out.
        self.last_message_at = time.monotonic()
        self.activity = SharedActivity(activity_file)
        self.activity.report(first_env, IMPORT)
        self.envs: set[int] = set()  # The envs that were built in it.
        self.awaited: set[int] = set()  # The envs for which it owes a reply.
        theirs = (their_requests, their_replies, activity_file)
        try:
            self.child = ChildProcess(
                process_main.main,
                *theirs,
                tables_file,
                *map(int, cpus),
                descriptors=(*theirs, tables_file),
                default_variables=dict.fromkeys(_THREAD_VARIABLES, "1"),  # The workers are the parallelism.
            )
        finally:
            for descriptor in theirs:
                os.close(descriptor)

    def send(self, command: Command, argument: object = None) -> None:
        self.channel.send(encode_request(command, argument))
        self.last_message_at = time.monotonic()

    def fault_if_overdue(self, timeouts: Timeouts) -> Fault | None:
        if not self.awaited:
            return None
        if activity := self.activity.read():
            return timeouts.fault_if_overdue(activity.phase, activity.began)
        # It owes a reply and is not at work on it: it was stopped, or a thread of an env holds the GIL.
        return timeouts.fault_if_overdue(STEP, max(self.last_message_at, self.activity.changed_at))

    def describe_exit(self) -> str:
        return describe_exit(self.child.popen.returncode)

    def kill(self) -> None:
        """End the worker, together with any process that its envs started."""
        self.child.kill()
        self.channel.close()
