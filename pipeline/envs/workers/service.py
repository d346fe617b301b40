"""Carries out a manager's requests on the envs of one worker."""

from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from typing import Any

from pipeline.data.trees import Tree
from pipeline.envs.faults import ENV_ERRORS, Fault, Phase
from pipeline.envs.preparation import prepared
from pipeline.envs.workers.messages import (
    PHASE_OF,
    Arguments,
    BuildOrder,
    EnvSpaces,
    Method,
    Replies,
    RunnerCall,
    StepOutcome,
)
from pipeline.envs.workers.runner import EnvRunner
from pipeline.envs.wrappers import AnyEnv, adapt_coroutines
from pipeline.kernel.errors import UsageError


class EnvService:
    """Holds a worker's envs. It calls `report(env_id, phase)` before each piece of work, so that this can be timed."""

    def __init__(self, report: Callable[[int, Phase], None], *, as_lists: bool = False) -> None:
        self.runners: dict[int, EnvRunner] = {}
        self._report, self._as_lists = report, as_lists

    def handle(self, method: Method, arguments: Arguments) -> Replies:
        """Call one of the methods below for each env, and turn whatever it raises into a `Fault`."""
        serve, phase = getattr(self, method), PHASE_OF[method]
        replies = {}
        for env_id, argument in arguments.items():
            try:
                self._report(env_id, phase)
                replies[env_id] = serve(env_id, argument)
            except ENV_ERRORS as error:
                replies[env_id] = Fault.of(error, phase)
        return replies

    def build(self, env_id: int, order: BuildOrder) -> EnvSpaces:
        with suppress(Exception):  # An env that is being replaced has failed already.
            self.close(env_id, None)
        env = adapt_coroutines(order.factory())
        if not all(hasattr(env, name) for name in ("observation_space", "action_space", "step", "reset")):
            raise UsageError(f"The factory of env {env_id} returned {env!r}, which is not a Gymnasium env.")
        is_in_order = env_id > next(reversed(self.runners), -1)
        report = partial(self._report, env_id)
        self.runners[env_id] = EnvRunner(prepared(env), report, self._as_lists, order.journal_bytes)
        if not is_in_order:  # It was rebuilt. Lockstep steps rely on the runners being in the envs' order.
            self.runners.update({each: self.runners.pop(each) for each in sorted(self.runners)})
        return EnvSpaces(env.observation_space, env.action_space)

    def reset(self, env_id: int, seed: int | None) -> Tree:
        return self.runners[env_id].reset(seed)

    def step(self, env_id: int, action: object) -> StepOutcome:
        return self.runners[env_id].step(action)

    def call(self, env_id: int, function: Callable[[AnyEnv], Any] | RunnerCall) -> Any:
        if isinstance(function, RunnerCall):
            return getattr(self.runners[env_id], function.method)(*function.arguments)
        return function(self.runners[env_id].env)

    def close(self, env_id: int, _: None) -> None:
        if env_id in self.runners:
            self.runners.pop(env_id).env.close()

    def close_all(self) -> None:
        self.handle("close", dict.fromkeys(self.runners))


def check_distinct_envs(runners: Collection[EnvRunner]) -> None:
    if len({id(getattr(runner.env, "unwrapped", runner.env)) for runner in runners}) < len(runners):
        raise UsageError("A factory returned an env that is in use. It must build a new one at each call.")
