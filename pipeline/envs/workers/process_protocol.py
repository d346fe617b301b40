"""The bytes that pass between a manager and a worker process, with each encoder beside its decoder.

They are pickled as plain tuples, because pickling a class looks it up by name in every message.
"""

import pickle
import warnings
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Literal

import cloudpickle
import numpy as np

from pipeline.data import trees
from pipeline.envs.faults import CALL, Fault
from pipeline.envs.workers.messages import EpisodeEnd, Method, Replies, StepOutcome
from pipeline.envs.workers.shared_memory import StepTables
from pipeline.kernel.errors import UsageError

# Beside the methods for its envs, a worker takes its `init_fn`, the layout of the shared memory, and the order to end.
Command = Method | Literal["init", "share_memory", "quit"]

# These two are not pickled, because they are sent in nearly every lockstep step.
STEP_ALL = b"S"  # A request to step all envs, with the actions in shared memory.
PLAIN_STEPS = b"P"  # Starts a reply: no episode ended and nothing failed. Only the infos follow.

_NUMPY_FLOATS = frozenset([np.float32, np.float64])


def encode_request(command: Command, argument: object) -> bytes:
    return _dumps((command, argument))


def decode_request(message: bytes) -> tuple[Command, Any]:
    command, argument = pickle.loads(message)
    return command, argument


def pickle_for_worker(value: object) -> bytes:
    """Pickle a user's object apart from its request.

    Unpickling it may import the user's modules, so the worker does that where it can be timed and can fail.
    """
    try:
        return bytes(cloudpickle.dumps(value))
    except Exception as error:
        raise UsageError(
            f"{value!r} can't be sent to a worker process: {error}. Create such objects inside the factory or the env."
        ) from error


def encode_result(env_id: int, result: object) -> bytes:
    """Encode one env's reply to anything but a step."""
    try:
        pickled = _dumps(result)
    except Exception as error:
        pickled = _dumps(Fault(CALL, f"its result can't leave the worker: {error}"))
    return _dumps(("result", env_id, pickled))


def encode_plain_steps(infos: list[Any]) -> bytes:
    """Encode the reply to `STEP_ALL` for when the rest of every outcome is in shared memory."""
    return PLAIN_STEPS + _pickle_infos(infos)


def encode_steps(outcomes: Mapping[int, StepOutcome | Fault], tables: StepTables | None) -> bytes:
    """Encode the replies to a step. With `tables`, the observations are written there."""
    steps: dict[int, object] = {}
    infos: list[Any] = []
    for env_id, outcome in outcomes.items():
        if type(outcome) is Fault:
            steps[env_id] = outcome
            infos.append(None)
            continue
        obs, end = outcome.obs, outcome.end
        if tables is not None:
            trees.assign(tables.obs, env_id, obs)
            obs = None
        end_fields = end and (end.total_reward, end.length, end.reset_obs)
        steps[env_id] = obs, outcome.reward, outcome.terminated, outcome.truncated, end_fields
        infos.append(outcome.info)
    return _dumps(("steps", steps, _pickle_infos(infos)))


def decode_replies(message: bytes, env_ids: set[int], tables: StepTables | None) -> Replies:
    """Decode any message from the worker that runs these envs."""
    if message[:1] == PLAIN_STEPS and tables is not None:
        return {
            env_id: StepOutcome(tables.copy_obs(env_id), tables.reward[env_id], False, False, info, None)
            for env_id, info in zip(sorted(env_ids), _unpickle_infos(message[1:], len(env_ids)), strict=True)
        }
    kind, *content = pickle.loads(message)
    if kind == "result":
        env_id, pickled = content
        return {env_id: _unpickle_result(pickled)}
    steps, pickled_infos = content
    replies = {}
    for (env_id, step), info in zip(steps.items(), _unpickle_infos(pickled_infos, len(steps)), strict=True):
        if type(step) is not Fault:
            obs, reward, terminated, truncated, end_fields = step
            obs = obs if tables is None else tables.copy_obs(env_id)
            step = StepOutcome(obs, reward, terminated, truncated, info, end_fields and EpisodeEnd(*end_fields))
        replies[env_id] = step
    return replies


class LazyInfos(Sequence[Any]):
    """The infos in every worker's `PLAIN_STEPS` reply, which are unpickled only if they are read."""

    def __init__(self, messages: list[bytes], env_num: int, envs_per_worker: int) -> None:
        self._messages, self._env_num, self._envs_per_worker = messages, env_num, envs_per_worker

    def __len__(self) -> int:
        return self._env_num

    def __getitem__(self, row: int | slice) -> Any:
        return self._infos[row]

    @cached_property
    def _infos(self) -> list[Any]:
        infos = [info for message in self._messages for info in _unpickle_infos(message[1:], self._envs_per_worker)]
        return infos[: self._env_num]


def _dumps(value: object) -> bytes:
    """Pickle with the quick pickler if possible. cloudpickle also takes lambdas and an entry script's classes."""
    try:
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    except Exception:
        return bytes(cloudpickle.dumps(value))


def _pickle_infos(infos: list[Any]) -> bytes:
    # NumPy's floats take twenty times as long to pickle as Python's.
    infos = [
        {key: float(x) if type(x) in _NUMPY_FLOATS else x for key, x in info.items()} if type(info) is dict else info
        for info in infos
    ]
    try:
        return _dumps(infos)
    except Exception:
        return _dumps([_picklable(info) for info in infos])


def _picklable(value: object) -> object:
    """Return the value with a description in place of whatever can't be pickled."""
    if isinstance(value, Mapping):
        return {_picklable(key): _picklable(child) for key, child in value.items()}
    try:
        _dumps(value)
    except Exception:
        return f"<{type(value).__name__} that can't leave its worker>"
    return value


def _unpickle_infos(pickled: bytes, count: int) -> list[Any]:
    infos = _unpickle_result(pickled)
    if type(infos) is Fault:
        warnings.warn(f"A step's info was dropped: {infos.problem}", stacklevel=1)
        return [{} for _ in range(count)]
    return list(infos)


def _unpickle_result(pickled: bytes) -> Any:
    try:
        return pickle.loads(pickled)
    except Exception as error:
        return Fault(CALL, f"its result can't be read outside the worker: {error!r}")
