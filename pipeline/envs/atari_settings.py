"""Reads a config for `AtariGames`. It describes single envs, so that any other `env.type` plays the same game."""

import inspect
from typing import Any

from gymnasium.envs.registration import EnvSpec

from pipeline.envs.atari import preprocess
from pipeline.envs.batched.atari import AtariGames
from pipeline.envs.builder import EnvBuilder
from pipeline.kernel.errors import ConfigError

_ENVS_OWN = ("game", "repeat_action_probability", "full_action_space", "max_num_frames_per_episode", "threads")
_WRAPPERS_OWN = inspect.signature(AtariGames).parameters.keys() - {"num_envs", *_ENVS_OWN}
_NO_EFFECT = (("frameskip", 1), ("obs_type", "rgb"), ("obs_type", "grayscale"), ("continuous", False))


def is_atari(spec: EnvSpec) -> bool:
    return spec.entry_point == "ale_py.env:AtariEnv"


def implied_preprocessing(builder: EnvBuilder) -> dict[str, Any]:
    """Return the keys of `env` that a bare Atari id stands for with `env.type=batched`. Other configs imply none."""
    says_more = builder.wrappers or builder.kwargs.keys() & {"frameskip", "obs_type"}
    if says_more or not is_atari(builder.spec) or builder.spec.kwargs.get("frameskip") not in (1, 4):
        return {}
    wrapper = {"name": f"{preprocess.__module__}:{preprocess.__name__}", "kwargs": {}}
    return {"kwargs": builder.kwargs | {"frameskip": 1}, "wrappers": [wrapper]}


def obstacle(builder: EnvBuilder) -> str | None:
    """Name what the config asks for and ale-py's vector env can't do, if there is anything."""
    if [each.func for each in builder.wrappers] != [preprocess] or builder.spec.additional_wrappers:
        return f"any env.wrappers but [{preprocess.__module__}:{preprocess.__name__}]"
    for name, value in ({"frameskip": 4} | builder.spec.kwargs | builder.kwargs).items():
        if name not in (*_ENVS_OWN, "max_episode_steps") and (name, value) not in _NO_EFFECT:
            return f"env.kwargs.{name}={value!r}"
    for name, value in builder.wrappers[0].keywords.items():
        if name not in _WRAPPERS_OWN and value is not False:
            return f"the option {name} of preprocess"
    return None


def make_atari(builder: EnvBuilder, num_envs: int, threads: int) -> AtariGames:
    if problem := obstacle(builder):
        raise ConfigError(f"env.type: ale-py's vector env can't do {problem}. Set env.type=serial.")
    given: dict[str, Any] = {"threads": threads} | builder.spec.kwargs | builder.kwargs
    options = {name: given[name] for name in given.keys() & _ENVS_OWN}
    options |= {name: value for name, value in builder.wrappers[0].keywords.items() if name in _WRAPPERS_OWN}
    # Beneath `preprocess`, a time limit counts frames.
    limit: Any = builder.max_episode_steps or given.get("max_episode_steps") or builder.spec.max_episode_steps
    with builder.as_config_errors(options):
        if has_limit := limit is not None and limit > 0:
            options["max_num_frames_per_episode"] = min(int(limit), given.get("max_num_frames_per_episode") or limit)
        env = AtariGames(num_envs, **options)
    if has_limit:  # So that evaluation adds no limit of its own.
        env.max_episode_steps = -(-int(limit) // options.get("frame_skip", 4))
    return env
