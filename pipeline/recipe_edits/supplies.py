"""Finds the policy, env manager and replay buffer that a list of middleware works on."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from pipeline.config.middleware_settings import MiddlewareSource
from pipeline.config.schema.common import Family
from pipeline.config.validated import Config, family_of
from pipeline.envs import EnvManager, make_env_manager
from pipeline.kernel.chain import Step
from pipeline.kernel.declarations import held_by, name_of, policy_of, role_of, walk
from pipeline.kernel.errors import ConfigError
from pipeline.kernel.router import Role
from pipeline.policies.adapter import PolicyFactory, StandIn, resolve_policy
from pipeline.replay.base import Replay

T = TypeVar("T")


def supplied_arguments(
    source: MiddlewareSource, cfg: Config, target: Step, steps: Sequence[Step], *, replaces: bool
) -> dict[str, object]:
    """Return those of `cfg`, `policy`, `env` and `buffer` that a middleware takes. Its target's own come first."""
    arguments: dict[str, object] = {}
    for name, is_required in source.wanted.items():
        found = [cfg] if name == "cfg" else _FINDERS[name](list(walk(target))) or _FINDERS[name](steps)
        if name == "env" and replaces and (evaluation_env := getattr(target, "evaluation_env", None)) is not None:
            found = [evaluation_env]
        elif name == "env" and not found and family_of(cfg) is Family.OFFLINE:
            found = [make_env_manager(cfg)]
        if len(found) == 1:
            arguments[name] = found[0]
        elif found:
            raise ConfigError(
                f"{name_of(source.use)} takes `{name}`, but the recipe has {len(found)}. "
                "Name as its target a step that works on the one that you mean."
            )
        elif is_required:
            member = "has it as `policy`" if name == "policy" else "lists it in `holds`"
            raise ConfigError(
                f"{name_of(source.use)} takes `{name}`, but no step of this recipe has one. Remove that argument, "
                f"or give it a default. A step of your own offers one if it {member}."
            )
    return arguments


def training_envs(steps: Sequence[Step]) -> list[EnvManager]:
    """List the env managers that these middleware hold."""
    return _distinct(each for each in _held(steps) if isinstance(each, EnvManager))


def _buffers(steps: Sequence[Step]) -> list[Replay]:
    return _distinct(each for each in _held(steps) if isinstance(each, Replay))


def _policies(steps: Sequence[Step]) -> list[object]:
    """List the policies that these middleware train, or else those that they act with."""
    owners = [step for step in steps if policy_of(step) is not None and not isinstance(policy_of(step), StandIn)]
    trainers = [step for step in owners if role_of(step) is Role.LEARNER]
    return _distinct(resolve_policy(policy_of(step)) for step in trainers or owners)


def _held(steps: Sequence[Step]) -> list[object]:
    # Asking a step that has a factory what it holds would build the policy before its time.
    return [each for step in steps if not isinstance(policy_of(step), PolicyFactory) for each in held_by(step)]


def _distinct(objects: Iterable[T]) -> list[T]:
    return list({id(each): each for each in objects}.values())


_FINDERS: dict[str, Callable[[Sequence[Step]], Sequence[object]]] = {
    "policy": _policies,
    "env": training_envs,
    "buffer": _buffers,
}
