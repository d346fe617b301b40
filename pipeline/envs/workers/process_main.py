"""What a worker process runs: it serves its manager's requests until the manager closes the channel."""

import pickle

from pipeline.data import trees
from pipeline.data.spaces import split_rows
from pipeline.envs.faults import ENV_ERRORS, IMPORT, INIT_FN, STEP, Fault, Phase
from pipeline.envs.workers.channel import Channel
from pipeline.envs.workers.messages import Method, StepOutcome
from pipeline.envs.workers.process_protocol import (
    STEP_ALL,
    decode_request,
    encode_plain_steps,
    encode_result,
    encode_steps,
)
from pipeline.envs.workers.service import EnvService
from pipeline.envs.workers.shared_memory import SharedActivity, StepTables
from pipeline.system.portability import kill_own_tree, pin_to_cpus


class _Worker:
    def __init__(self, channel: Channel, activity: SharedActivity, tables_file: int) -> None:
        self._channel, self._activity, self._tables_file = channel, activity, tables_file
        self._service = EnvService(activity.report)
        self._tables: StepTables | None = None
        self._pickled_init_fn: bytes | None = None

    def serve(self) -> None:
        while True:
            self._activity.report_idle()
            for message in self._channel.receive():
                if message == STEP_ALL and self._tables is not None:
                    self._send(self._step_all(self._tables))
                    continue
                command, argument = decode_request(message)
                if command == "quit":
                    self._service.close_all()
                    return
                if command == "init":
                    self._pickled_init_fn = argument
                elif command == "share_memory":
                    self._tables = StepTables(self._tables_file, *pickle.loads(argument))
                elif command == "step":
                    self._send(encode_steps(self._service.handle(command, argument), self._tables))
                else:
                    for env_id, pickled in argument.items():
                        self._send(encode_result(env_id, self._handle(command, env_id, pickled)))

    def _send(self, message: bytes) -> None:
        self._activity.report_idle()  # A long reply may wait for the manager to read it, which is not the env's time.
        self._channel.send(message)

    def _handle(self, method: Method, env_id: int, pickled: bytes) -> object:
        phase: Phase = IMPORT
        try:
            if self._pickled_init_fn is not None:
                self._activity.report(env_id, phase)
                init_fn = pickle.loads(self._pickled_init_fn)
                self._activity.report(env_id, phase := INIT_FN)
                init_fn()
                self._pickled_init_fn = None
            self._activity.report(env_id, phase := IMPORT)
            argument = pickle.loads(pickled)
        except ENV_ERRORS as error:
            return Fault.of(error, phase)
        return self._service.handle(method, {env_id: argument})[env_id]

    def _step_all(self, tables: StepTables) -> bytes:
        """Step every env, and return the encoded reply.

        It does the work of a "step" request in one loop: between costly env steps, every call starts with cold caches.
        """
        actions, obs, rewards = tables.action, tables.obs, tables.reward_view
        actions = split_rows(tables.action_space, actions) if type(actions) is dict else actions.copy()
        outcomes: dict[int, StepOutcome | Fault] = {}
        infos, report = [], self._activity.report
        for env_id, runner in self._service.runners.items():
            report(env_id, STEP)
            try:
                outcomes[env_id] = outcome = runner.step(actions[env_id])
            except ENV_ERRORS as error:
                outcomes[env_id] = Fault.of(error, STEP)
            else:
                if outcome.end is None:
                    trees.assign(obs, env_id, outcome.obs)
                    rewards[env_id] = outcome.reward
                    infos.append(outcome.info)
        return encode_plain_steps(infos) if len(infos) == len(outcomes) else encode_steps(outcomes, tables)


def main(requests: int, replies: int, activity_file: int, tables_file: int, *cpus: int) -> None:
    """Serve on these file descriptors, pinned to `cpus` if there are any."""
    if cpus:
        pin_to_cpus(cpus)
    try:
        _Worker(Channel(requests, replies), SharedActivity(activity_file), tables_file).serve()
    except EOFError:
        kill_own_tree()
