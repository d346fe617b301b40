"""Builds the steps that a config's `middleware` names, and puts them into a task's list."""

from collections.abc import Mapping
from functools import partial
from typing import Any, get_args

from pipeline.config.middleware_settings import MiddlewareSource, middleware_sources
from pipeline.config.validated import Config
from pipeline.kernel.chain import Step
from pipeline.kernel.declarations import (
    declaration_of,
    declaration_or_defaults,
    declare,
    held_by,
    name_of,
    policy_of,
    role_of,
    walk,
)
from pipeline.kernel.errors import ConfigError, UsageError
from pipeline.kernel.router import Role
from pipeline.kernel.targets import Relation, Target, find_target
from pipeline.kernel.task import Task
from pipeline.kernel.wiring import AppliedEdits
from pipeline.recipe_edits.supplies import supplied_arguments


class ConfiguredStep(partial[object]):
    """A middleware with what its entry adds: a function's arguments, a role, and a replaced step's duties.

    The middleware itself is left as it is, since another task may use it too.
    """

    __wrapped__: Step

    @property
    def is_undeclared(self) -> bool:
        return any(declaration_of(part) is None for part in walk(self.__wrapped__))


def apply_edits(task: Task, cfg: Config) -> None:
    """Edit the task's list as `cfg.middleware` says, unless that has been done."""
    applied, edits = task.shared(AppliedEdits), cfg.get("middleware") or []
    if edits in applied:
        return
    applied.append(edits)
    original = [part for step in task.middleware for part in walk(step)]
    last_after: dict[int, Step] = {}  # Several steps after one target keep the order of their entries.
    for edit, source in zip(edits, middleware_sources(cfg), strict=True):
        relation: Relation = next(each for each in get_args(Relation) if edit[each] is not None)
        try:
            target = find_target(task.middleware, edit[relation])
            supplied = supplied_arguments(source, cfg, target.step, original, replaces=relation == "replace")
            step = _configured(source, supplied, relation, target)
            neighbour = last_after.get(id(target.step)) if relation == "after" else None
            is_there = any(part is neighbour for each in task.middleware for part in walk(each))
            after = neighbour if is_there else edit["after"]
            task.use(step, before=edit["before"], after=after, replace=edit["replace"])
        except UsageError as error:
            raise ConfigError(f"{source.key}: {error}") from error
        except Exception as error:
            error.add_note(f"Raised while building {source.key}, {edit['use']}.")
            raise
        if relation == "after":
            last_after[id(target.step)] = step


def _configured(source: MiddlewareSource, supplied: Mapping[str, object], relation: Relation, target: Target) -> Step:
    step: Any = source.use
    arguments = {**source.settings, **supplied}
    if isinstance(step, type):
        step, arguments = step(**arguments), {}
    # A replacement that is given the policy, env or buffer takes over what the replaced step did with it.
    replaced = list(walk(target.step)) if relation == "replace" else []
    holds = [each for each in supplied.values() if any(each is held for part in replaced for held in held_by(part))]
    filled = [each for part in replaced for each in declaration_or_defaults(part).fills]
    fills = [each for each in filled if each is supplied.get("buffer")]
    if role_of(step) is not None and not (arguments or holds or fills):
        return step  # type: ignore[no-any-return]
    declared, configured = declaration_or_defaults(step), ConfiguredStep(step, **arguments)
    vars(configured).update(__wrapped__=step, __name__=name_of(step))
    declare(
        role=role_of(step) or _default_role(relation, target),
        fills=fills,
        runs_first=declared.runs_first,
        leader_only=declared.leader_only,
    )(configured)
    if holds:
        vars(configured)["holds"] = holds
    if any(policy_of(part) is not None for part in replaced):
        vars(configured)["policy"] = supplied.get("policy")
    return configured


def _default_role(relation: Relation, target: Target) -> Role:
    """The learner sees all that the other nodes have written, and its state is saved, so it is the usual place."""
    role = role_of(target.outermost)
    follows_target = relation == "replace" or target.container is not None or role is Role.COLLECTOR
    return role if role is not None and follows_target else Role.LEARNER
