"""Describes the released names, and finds the changes to them that would break a caller.

A description maps each dotted name to what a caller can rely on. An attribute or property has `{}`, so one may become
the other. Annotations and the modules where things are defined are no part of it.
"""

import dataclasses
import enum
import inspect
import pkgutil
from contextlib import closing, suppress
from importlib import import_module

import gymnasium as gym
import numpy as np

MODULES = [
    "middleware",
    "middleware.recipes",
    "pipeline",
    "pipeline.config",
    "pipeline.connectors",
    "pipeline.datasets",
    "pipeline.envs",
    "pipeline.envs.atari",
    "pipeline.export",
    "pipeline.policies",
    "pipeline.replay",
]
# In no `__all__`, but docs, shipped configs or the configs of stored runs name them.
SHOWN = [
    "pipeline.datasets.pendulum:demonstrations",
    "pipeline.datasets.pendulum:mixed",
    "pipeline.envs.blind:positions_only",
    "pipeline.training:train",
]
# Undocumented hooks between the stock parts: a member of any class, or of the one that is named.
INTERNAL = {
    *("after_update", "before_run", "declaration", "holds", "is_leaders_job", "on_arrays"),
    *("runs_first", "runs_last", "state_name", "use_buffer"),
    *("Task.emit_here", "Task.measure", "Task.members", "Task.place"),
    *("ContextExchanger.connect", "data_pusher.runs_elsewhere", "termination_checker.is_reached"),
    *("interaction_evaluator.is_due", "interaction_evaluator.note_evaluation"),
}
# Apart from exceptions, only these are promised as bases. That one algorithm extends another is not.
BASES = {"Connector", "Context", "EnvManager", "TreeValue"}
OPERATORS = {"__enter__", "__exit__", "__getitem__", "__iter__", "__len__", "__reversed__", "__setitem__"}


def describe_module(name):
    module = import_module(name)
    found = {}
    for each in module.__all__:
        with suppress(AttributeError):
            found |= describe(f"{name}.{each}", getattr(module, each))
    return found


def describe_shown():
    found = {}
    for each in SHOWN:
        with suppress(ImportError, AttributeError):
            found |= describe(each, pkgutil.resolve_name(each))
    return found


def describe_returned(team_run, single_run):
    """The documented members that only an instance has, or whose class is not exported."""
    found = {}
    for label, value, members in _instances(team_run, single_run):
        for name in members.split():
            if hasattr(value, name):
                member = getattr(value, name)
                found[f"{label}.{name}"] = {"call": _arguments(member)} if inspect.ismethod(member) else {}
    return found


def _instances(team_run, single_run):
    from pipeline import OnlineRLContext, Task, load_config, load_policy
    from pipeline.envs import AsyncEnvManager, EnvError, make_env_manager
    from pipeline.policies import make_policy
    from pipeline.replay import LazyStackStorage, ReplayBuffer

    yield "load_policy(one agent)", load_policy(single_run), "act value reset state_dict policy"
    yield "load_policy(team)", load_policy(team_run), "act value reset state_dict policy"

    task = Task()
    with task.start(ctx=OnlineRLContext()):
        yield "task", task, "ctx finish router"
        yield "task.router", task.router, "is_active node_id rank peers"

    with closing(make_env_manager(load_config({"env": {"id": "CartPole-v1"}, "policy": {"type": "dqn"}}))) as env:
        yield "env", env, "env_num"
        yield "env.ready", env.ready, "env_id obs first"
    with closing(AsyncEnvManager([lambda: gym.make("CartPole-v1")], backend="threading", stack="lazy")) as env:
        yield "lazy env.ready_obs", env.ready_obs, "dense"
    yield "EnvError(...)", EnvError("It broke.", 0, "step"), "env_id phase"

    buffer = ReplayBuffer(4, storage=LazyStackStorage())
    buffer.add({"reward": np.ones(1)})
    yield "lazy_stack sample", buffer.sample(1), "dense reward"

    box, discrete = gym.spaces.Box(-1, 1, (2,)), gym.spaces.Discrete(2)
    critics = "actor_optimizer critic_optimizer"
    for algorithms, actions, members in [
        ("ppo a2c impala dqn c51 qrdqn bc", discrete, "optimizer"),
        ("td3 ddpg iql", box, critics),
        ("sac cql", box, f"{critics} alpha_optimizer"),
        ("discrete_sac", discrete, f"{critics} alpha_optimizer"),
    ]:
        for algorithm in algorithms.split():
            cfg = load_config({"env": {"id": "any"}, "policy": {"type": algorithm}, "fused": False})
            policy = make_policy(cfg, box, actions)
            yield f"{algorithm} policy", policy, f"{members} connectors model observation_space action_space"
    yield "policy.connectors", policy.connectors, "env_to_model model_to_env learner observation_space recorded_space"


def describe(name, value):
    if inspect.isroutine(value):
        return {name: {"call": _arguments(value)}}
    if not inspect.isclass(value):
        return {name: {}}
    found = {name: {}}
    if issubclass(value, enum.Enum):
        return found | {f"{name}.{key}": {"value": repr(each.value)} for key, each in value.__members__.items()}
    with suppress(ValueError):  # An exception without a constructor of its own has no signature.
        found[name]["call"] = _arguments(value)
    is_error = issubclass(value, BaseException)
    if bases := [each.__name__ for each in value.__mro__[1:-1] if is_error or each.__name__ in BASES]:
        found[name]["bases"] = bases
    for member in sorted(_members(value)):
        if not {member, f"{name.rpartition('.')[2]}.{member}"} & INTERNAL:
            found[f"{name}.{member}"] = _member(value, member)
    return found


def _members(cls):
    ours = {"middleware", "pipeline", cls.__module__.partition(".")[0]}
    for base in cls.__mro__:
        if base.__module__.partition(".")[0] in ours:
            for name in [*vars(base), *getattr(base, "__dataclass_fields__", ())]:
                if not name.startswith("_") or name in {"__call__", *OPERATORS}:
                    yield name


def _member(cls, name):
    field = getattr(cls, "__dataclass_fields__", {}).get(name)
    if field is not None and field.default_factory is not dataclasses.MISSING:
        return {"value": _literal(field.default_factory())}  # The signature has the other defaults.
    member = inspect.getattr_static(cls, name, None)
    if isinstance(member, classmethod | staticmethod):
        return {"call": _arguments(getattr(cls, name)), "on_class": True}
    if inspect.isfunction(member) and name not in OPERATORS and field is None:
        return {"call": _arguments(member.__get__(cls))}
    return {}


def _arguments(function):
    """As they are written after `def`: `["a", "/", "b=1", "*", "c", "**options"]`."""
    written, last = [], None
    for each in inspect.signature(function).parameters.values():
        if last is each.POSITIONAL_ONLY and each.kind is not last:
            written.append("/")
        if each.kind is each.KEYWORD_ONLY and last not in (each.KEYWORD_ONLY, each.VAR_POSITIONAL):
            written.append("*")
        stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
        written.append(stars + each.name + ("" if each.default is each.empty else f"={_literal(each.default)}"))
        last = each.kind
    return [*written, "/"] if last is inspect.Parameter.POSITIONAL_ONLY else written


def _literal(value):
    """Other objects are `...`, because their repr holds an address or the name of an unreleased class."""
    is_plain = value is None or isinstance(value, int | float | str | tuple | list | dict | frozenset | enum.Enum)
    return repr(value) if is_plain else "..."


def breaks(released, today):
    """A sentence for each way in which `today` fails a caller who relies on `released`."""
    found = []
    for name, old in released.items():
        if (new := today.get(name)) is None:
            found.append(f"{name} is gone")
            continue
        found += [f"{name} is no longer a {base}" for base in old.get("bases", ()) if base not in new.get("bases", ())]
        if "value" in old and old["value"] != new.get("value"):
            found.append(f"{name} was {old['value']}, and is {new.get('value')}")
        if old.get("on_class") and not new.get("on_class"):
            found.append(f"{name} can no longer be called on the class")
        if "call" in old and "call" in new:
            found += [f"{name}: {each}" for each in _call_breaks(old["call"], new["call"])]
        elif "call" in old:
            found.append(f"{name} can no longer be called")
        elif "call" in new and not old:
            found.append(f"{name} was an attribute, and must now be called")
    return found


@dataclasses.dataclass
class _Argument:
    name: str
    default: str
    position: int | None
    by_keyword: bool


def _parsed(written):
    arguments, by_position, by_keyword = [], True, "/" not in written
    for each in written:
        if each == "/":
            by_keyword = True
        elif each.startswith("*"):
            by_position = False
        else:
            name, _, default = each.partition("=")
            arguments.append(_Argument(name, default, len(arguments) if by_position else None, by_keyword))
    return arguments, {"**" if each.startswith("**") else "*" for each in written if each[0] == "*" and each != "*"}


def _call_breaks(released, today):
    (old, old_stars), (new, new_stars) = _parsed(released), _parsed(today)
    for stars in sorted(old_stars - new_stars):
        yield f"it no longer takes {stars}arguments"
    matched = []
    for was in old:
        same = (each for each in new if (each.name == was.name if was.by_keyword else each.position == was.position))
        if (now := next(same, None)) is None:
            yield f"the argument {was.name} is gone"
            continue
        matched.append(now)
        if was.position not in (None, now.position):
            yield f"the argument {was.name} is no longer at position {was.position}"
        if was.by_keyword and not now.by_keyword:
            yield f"the argument {was.name} can no longer be named"
        if was.default and not now.default:
            yield f"the argument {was.name} is now required"
        elif was.default and was.default != now.default:
            yield f"the default of {was.name} was {was.default}, and is {now.default}"
    for now in new:
        if now not in matched and not now.default:
            yield f"the new argument {now.name} is required"
        elif now not in matched and now.position is not None and "*" in old_stars:
            yield f"the new argument {now.name} takes the first of the *arguments"
