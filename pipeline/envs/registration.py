"""Gets Gymnasium ids registered, which takes an import of their package, and for some packages a call."""

import difflib
import importlib.util
import inspect
import re
from types import ModuleType
from typing import NamedTuple

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from pipeline.kernel.errors import ConfigError
from pipeline.system.imports import import_module


class _Suite(NamedTuple):
    ids: str  # A pattern for their beginning.
    modules: tuple[str, ...]  # It needs them all, and the last registers the ids.
    requirement: str


_SUITES = (
    _Suite("ALE/|.*NoFrameskip", ("ale_py",), "'rlpipe[atari]'"),
    _Suite("MiniGrid-|BabyAI-", ("minigrid",), "minigrid"),
    _Suite("MinAtar/", ("minatar.gym",), "minatar"),
    _Suite("dm_control/", ("dm_control", "shimmy"), "shimmy dm-control"),
    _Suite(
        "Fetch|(Point|Ant)Maze_|Hand(Reach|Manip)|AdroitHand|FrankaKitchen",
        ("gymnasium_robotics",),
        "gymnasium-robotics",
    ),
    _Suite(
        "(highway|merge|roundabout|parking|intersection|racetrack|two-way|u-turn)-", ("highway_env",), "highway-env"
    ),
    _Suite("popgym-", ("popgym",), "popgym"),
)


def registered_spec(name: str) -> EnvSpec | None:
    """Return the spec with this id, or if it has no version, the newest one."""
    versions = [spec for spec in gym.registry.values() if spec.id.rpartition("-v")[0] == name]
    return gym.registry.get(name) or max(versions, key=lambda each: each.version or 0, default=None)


def find_registered(name: str, module: ModuleType | None) -> EnvSpec:
    """Return the spec of an id, which the `module` before its colon or a well-known suite may yet have to register."""
    if module is not None:
        _register(name, module)
    suite = next((each for each in _SUITES if re.match(each.ids, name)), None)
    if suite is not None and registered_spec(name) is None:
        if not all(importlib.util.find_spec(each.partition(".")[0]) for each in suite.modules):
            needs = "an extra" if "rlpipe" in suite.requirement else "a package that is not installed"
            raise ConfigError(f"env.id: {name} needs {needs}: pip install {suite.requirement}")
        _register(name, import_module(suite.modules[-1], "env.id"))
    if (spec := registered_spec(name)) is None:
        raise ConfigError(f"env.id: Gymnasium has no env {name!r}. {_advice(name, module, suite)}")
    return spec


def _register(name: str, module: ModuleType) -> None:
    """Call the module's `register_envs()`, as MinAtar needs, if importing it has not registered the id."""
    hook = vars(module).get("register_envs")
    is_its_own = inspect.isfunction(hook) and hook.__module__.partition(".")[0] == module.__name__.partition(".")[0]
    if hook and is_its_own and not inspect.signature(hook).parameters and not _is_known(name):
        hook()


def _is_known(name: str) -> bool:
    """Tell whether the id or its namespace is registered. Registering a namespace again would warn of each id."""
    namespace, slash, _ = name.rpartition("/")
    return registered_spec(name) is not None or bool(
        slash and namespace in {s.namespace for s in gym.registry.values()}
    )


def _advice(name: str, module: ModuleType | None, suite: _Suite | None) -> str:
    prefix = "" if module is None else f"{module.__name__}:"
    by_lowercase = {known.lower(): known for known in gym.registry}
    near = difflib.get_close_matches(name.lower(), by_lowercase, n=1, cutoff=0.7)
    guess = f"Did you mean {prefix + by_lowercase[near[0]]!r}? " if near else ""
    if suite is not None:
        return f"{guess}It is none of the ids that {suite.modules[-1]} registers."
    if module is not None:
        cause = (
            f"Importing {module.__name__} does not register it. If that takes a call, make it in a module of your own, "
            f'and write "my_module:{name}".'
        )
    else:
        cause = f'If a module registers it, name that first, so that it is imported: "{_likely_module(name)}:{name}".'
    return (
        f'{guess}{cause} You can also name a class, or a function that builds the env: "my_module:MyEnv". '
        "A PettingZoo env takes policy.type=ippo or mappo, or self_play={}."
    )


def _likely_module(name: str) -> str:
    namespace = name.rpartition("/")[0]
    candidates = [each for each in (namespace, namespace.lower()) if each.isidentifier()]
    return next(filter(importlib.util.find_spec, candidates), "my_module")
