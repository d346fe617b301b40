"""Carries out a manager's requests on the envs of one worker."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym

from pipeline.envs.faults import CALL, CLOSE, CONSTRUCTOR, RESET, STEP, Fault
from pipeline.envs.workers.runner import ENV_ERRORS, EnvRunner
from pipeline.envs.wrappers import adapt_coroutines
from pipeline.kernel.errors import UsageError

EnvFactory = Callable[[], gym.Env[Any, Any]]
Replies = list[tuple[int, Any]]

PHASE_OF = {"build": CONSTRUCTOR, "reset": RESET, "step": STEP, "call": CALL, "close": CLOSE}


class OnRunner(NamedTuple):
    """A call to an env's runner, and not to the env."""

    method: str
    arguments: tuple[Any, ...] = ()


class EnvService:
    """A request is the name of a method below, and an argument for each env that it concerns."""

    def __init__(self, report: Callable[[int, str], None], *, as_lists: bool = False) -> None:
        self.runners: dict[int, EnvRunner] = {}
        self._report, self._as_lists = report, as_lists

    def handle(self, method: str, arguments: dict[int, Any]) -> Replies:
        serve, phase = getattr(self, method), PHASE_OF[method]
        replies = []
        for env_id, argument in arguments.items():
            try:
                self._report(env_id, phase)
                replies.append((env_id, serve(env_id, argument)))
            except ENV_ERRORS as error:
                replies.append((env_id, Fault.of(error, phase)))
        return replies

    def build(self, env_id: int, factory: EnvFactory) -> tuple[gym.Space[Any], gym.Space[Any]]:
        with suppress(Exception):  # If there is one, it has failed already.
            self.close(env_id, None)
        env = adapt_coroutines(factory())
        if not all(hasattr(env, name) for name in ("observation_space", "action_space", "step", "reset")):
            raise UsageError(f"The factory of env {env_id} returned {env!r}, which is not a Gymnasium env.")
        is_in_order = env_id > next(reversed(self.runners), -1)
        self.runners[env_id] = EnvRunner(env, partial(self._report, env_id), self._as_lists)
        if not is_in_order:  # A rebuilt env. Lockstep steps go through the runners in the envs' order.
            self.runners.update({each: self.runners.pop(each) for each in sorted(self.runners)})
        return env.observation_space, env.action_space

    def reset(self, env_id: int, seed: int | None) -> Any:
        return self.runners[env_id].reset(seed)

    def step(self, env_id: int, action: Any) -> Any:
        return self.runners[env_id].step(action)

    def call(self, env_id: int, function: Callable[[gym.Env[Any, Any]], Any] | OnRunner) -> Any:
        if isinstance(function, OnRunner):
            return getattr(self.runners[env_id], function.method)(*function.arguments)
        return function(self.runners[env_id].env)

    def close(self, env_id: int, _: None) -> None:
        if env_id in self.runners:
            self.runners.pop(env_id).env.close()

    def close_all(self) -> Replies:
        return self.handle("close", dict.fromkeys(self.runners))
