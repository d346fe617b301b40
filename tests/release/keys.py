"""Describes the config keys through `load_config`, and finds the changes to them that would break a config.

A case is a few overrides, with "; " between them. The first names the algorithm. It lists only what its further
overrides add or change, and what all algorithms have alike is listed once, under `EVERY`.
"""

import re

from pipeline import ConfigError, load_config

EVERY = "every algorithm"
SLICES = ["slice", "slice_without_replacement", "prioritized_slice", "streaming_slice"]
# These bring up keys, or defaults, that the plain config of an algorithm lacks.
OPTIONAL = {
    "ppo": [
        "self_play={}",
        "env.wrappers=[{name: 'mine:wrap'}]",
        "policy.learn.lr={start: 0.5}",
        "policy.learn.clip_ratio={start: 0.5, fraction: 0.25}",
    ],
    "dqn": [
        "self_play={}",
        "hindsight={}",
        "policy.model.recurrent=gru",
        "policy.eps={steps: 7}",
        "replay.transforms=[{name: 'mine:transform'}]",
        "replay.members=[{}]",
        "replay.members=[{load: demos}]",
        *(f"replay.storage={each}" for each in ["memmap", "device", "list", "lazy_stack"]),
        "replay.storage={type: tensors, source: demos}",
        *(f"replay.writer={each}" for each in ["max_value", "immutable"]),
        *(f"replay.sampler={each}" for each in ["without_replacement", "consuming", "prioritized", *SLICES]),
        "replay.unit=nstep",
        "replay.unit={type: sequence, length: 2}",
    ],
}


def loaded(case, *overrides):
    return load_config({"env": {"id": "any"}, "run_dir": "run"}, [*case.split("; "), *overrides])


def flattened(section, prefix=""):
    """The sections in a list are numbered, as in `replay.members.0.size`."""
    found = {}
    for name, value in section.items():
        if isinstance(value, list) and value and isinstance(value[0], dict):
            value = dict(enumerate(value))
        is_section = isinstance(value, dict) and value
        found |= flattened(value, f"{prefix}{name}.") if is_section else {f"{prefix}{name}": value}
    return found


def defaults_of(case):
    return flattened(loaded(case))


def choices_of(case):
    """Read from the error that a wrong choice gets. Only recording does this, so the wording may change."""
    found = {}
    for key in defaults_of(case):
        try:
            loaded(case, f"{key}=wrong")
        except ConfigError as error:
            if listed := re.search(rf"^{key.removesuffix('.type')}\S*: .*The choices are: (.*)\.$", str(error), re.M):
                found[key] = [each.strip("'") for each in listed[1].split(", ")]
    return found


def by_case(describe):
    algorithms = choices_of("policy.type=ppo")["policy.type"]
    plain = {case: describe(case) for case in (f"policy.type={each}" for each in algorithms)}
    first, *others = plain.values()
    shared = {key: value for key, value in first.items() if all((key, value) in each.items() for each in others)}
    found = {EVERY: shared} | {case: _beyond(shared, values) for case, values in plain.items()}
    for algorithm, overrides in OPTIONAL.items():
        base = f"policy.type={algorithm}"
        found |= {f"{base}; {each}": _beyond(plain[base], describe(f"{base}; {each}")) for each in overrides}
    return found


def _beyond(known, values):
    return {key: value for key, value in values.items() if (key, value) not in known.items()}


def of_case(record, case):
    return record[case] if "; " in case else record[EVERY] | record[case]


def breaks(released, today):
    """A sentence for each key of a flattened config that is gone, or has another default."""
    found = []
    for key, old in released.items():
        if key not in today:
            found.append(f"{key} is gone")
        elif today[key] != old:
            found.append(f"the default of {key} was {old!r}, and is {today[key]!r}")
    return found


def refusals(case, overrides):
    """What `load_config` says to each of these that it refuses."""
    found = []
    for each in overrides:
        try:
            loaded(case, each)
        except ConfigError as error:
            found.append(f"{each} is refused: {error}")
    return found
