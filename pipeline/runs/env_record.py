"""What a checkpoint says about the envs that its policy was trained on."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from pipeline.envs.descriptions import LayerDescription
from pipeline.envs.statistics import EnvStatistics, ObservationStep, WrapperStatistics, pooled
from pipeline.runs.checkpoints.numbered import newest_whole
from pipeline.runs.json_files import DamagedError

COMPONENT = "training_envs"
_FIRST_COUNT = 1e-4  # Gymnasium's `RunningMeanStd` counts up from here.


class EnvRecord(TypedDict):
    """The checkpoint component `training_envs`."""

    statistics: EnvStatistics | None
    by_hand: list[list[LayerDescription]] | None  # Each kind of env, if a script built them without the config.


def env_record_of(run_dir: Path, components: Mapping[str, Any]) -> EnvRecord:
    """Return the record among a checkpoint's components, or for one that has none, what the run's journals tell."""
    if COMPONENT in components:
        record: EnvRecord = components[COMPONENT]
        return record
    runners = []
    with suppress(DamagedError):
        if (newest := newest_whole(run_dir / "checkpoints", ["state.envs"])) is not None:
            runners = (newest.components.get("state.envs", {}).get("episodes") or {}).get("runners", [])
    envs = [list(_statistics_in(each["journal"]["before_reset"]))[::-1] for each in runners if each]
    if not (envs := [each for each in envs if each]):
        return EnvRecord(statistics=None, by_hand=None)
    names = [each["wrapper"] for each in envs[0] if "obs_rms" in each["state"]]
    steps = [ObservationStep(wrapper=name, has_statistics=True, space=None, epsilon=None) for name in names]
    return EnvRecord(statistics=EnvStatistics(envs=[pooled(envs)], observation_steps=steps), by_hand=None)


def _statistics_in(journal: Sequence[Any]) -> Iterator[WrapperStatistics]:
    """Pick the means, variances and counts out of a journal's unnamed values, outermost first."""
    for mean, var, count in zip(journal, journal[1:], journal[2:], strict=False):
        are_arrays = all(isinstance(each, np.ndarray | np.floating) for each in (mean, var))
        if are_arrays and mean.shape == var.shape and isinstance(count, float) and abs(count % 1 - _FIRST_COUNT) < 1e-5:
            wrapper, name = ("NormalizeObservation", "obs_rms") if mean.ndim else ("NormalizeReward", "return_rms")
            yield WrapperStatistics(wrapper=wrapper, state={name: {"mean": mean, "var": var, "count": count}})
