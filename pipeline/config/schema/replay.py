"""The keys of the `replay` section. docs/replay.md explains them."""

import operator
from functools import reduce
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Discriminator, Field, StrictBool, Tag, model_validator

from pipeline.config.schema.fields import (
    BY_SHAPE,
    Count,
    Device,
    Fraction,
    ImportPath,
    Named,
    PathText,
    Positive,
    ScheduleSettings,
    Section,
    Size,
    Weight,
)

Layout = Literal["flat", "batch_time"]
Overhang = Annotated[StrictBool, Tag("<flag>")] | Annotated[Count, Tag("<steps>")]


class Kind(Section):
    type: str


class Memmap(Kind):
    path: PathText | None = None
    """where it is kept; `None` is a temporary file"""


class OnDevice(Kind):
    device: Device | Literal["auto"] = "auto"
    """where the rows lie; `"auto"` is the config's `device`"""


class Tensors(Kind):
    source: PathText
    """a `.npz` or `.safetensors` file, or a `"module:function"`"""


class Items(Kind):
    device: Device = "cpu"


class LazyStackSettings(Kind):
    stack_dim: Count = 0
    """the axis along which a sample's columns are stacked"""


class RoundRobin(Kind):
    track_generations: bool = False
    """samples carry `index_generation`"""


class MaxValue(Kind):
    rank_key: str = "reward"
    """the column that ranks the rows"""
    reduction: Literal["sum", "mean", "median", "min", "max"] = "sum"
    """makes one rank of several numbers"""


class WithoutReplacement(Kind):
    shuffle: bool = True
    """each epoch"""
    drop_last: bool = False
    """leaves out an epoch's short last batch"""


class Consuming(Kind):
    max_sample_count: Size = 1
    """draws after which a row retires"""


class BetaSchedule(ScheduleSettings):
    start: Weight = 0.4
    end: Weight = 1.0


class Prioritized(Kind):
    alpha: Weight = 0.6
    """the exponent of the priorities"""
    beta: Annotated[Annotated[Weight, Tag("<number>")] | Annotated[BetaSchedule, Tag("<schedule>")], BY_SHAPE] = Field(
        default_factory=BetaSchedule
    )
    """the exponent of the importance weights. A schedule's fields have these defaults"""
    eps: Positive = 1e-8
    """is added to each priority"""
    priority_key: str = "td_error"
    """the column with a new row's priority"""
    reduction: Literal["max", "min", "mean", "median"] = "max"
    """makes one priority of several numbers"""
    normalize: Literal["buffer", "batch"] = "buffer"
    """over which the weights are normalised"""


class SlicesSettings(Kind):
    slice_len: Size | None = None
    """steps in a slice; this or `num_slices` is required"""
    num_slices: Size | None = None
    """slices in a batch"""
    strict_length: bool = True
    """`False` lets an episode that is too short come whole"""
    span: Annotated[
        list[Overhang], BeforeValidator(lambda span: span if isinstance(span, list | tuple) else [span, span])
    ] = [False, False]
    """steps that a window may hang over an episode's start and end; `True` is all but one. One value serves both"""
    pad: bool = False
    """fills short slices by repeating their last row"""
    layout: Layout = "flat"
    """`"batch_time"` gives [slices, time, ...]"""


class Slice(SlicesSettings):
    by: Literal["window", "episode"] = "window"
    """what is drawn equally often"""


class SliceWithoutReplacement(SlicesSettings, WithoutReplacement):
    pass


class PrioritizedSlice(SlicesSettings, Prioritized):
    pass


class NStepSettings(Kind):
    steps: Size | None = None
    """`None` is `policy.nstep`"""


class SequenceSettings(Kind):
    length: Size
    """steps that are learned from"""
    burn_in: Count = 0
    """steps before those"""
    bootstrap: Count = 0
    """steps after them"""
    dilation: Size = 1
    """the distance between the steps"""
    boundary: Literal["pad", "stop", "include_reset"] = "pad"
    """what happens at an [episode's edge](replay.md#units)"""
    layout: Layout = "flat"
    """`"batch_time"` gives [sequences, time, ...]"""


KINDS: dict[str, dict[str, type[Section]]] = {  # The first of each is the default.
    "storage": {
        "array": Kind,
        "memmap": Memmap,
        "device": OnDevice,
        "tensors": Tensors,
        "list": Items,
        "lazy_stack": LazyStackSettings,
    },
    "writer": {"round_robin": RoundRobin, "max_value": MaxValue, "immutable": RoundRobin},
    "sampler": {
        "uniform": Kind,
        "without_replacement": WithoutReplacement,
        "consuming": Consuming,
        "prioritized": Prioritized,
        "slice": Slice,
        "slice_without_replacement": SliceWithoutReplacement,
        "prioritized_slice": PrioritizedSlice,
        "streaming_slice": Slice,
    },
    "unit": {"transition": Kind, "nstep": NStepSettings, "sequence": SequenceSettings},
}


def _as_section(given: Any) -> dict[str, Any]:
    return given if isinstance(given, dict) else {"type": given}


def _one_of(role: str) -> Any:
    """A section whose `type` decides its other keys. The type alone will do."""
    kinds = KINDS[role]
    union = reduce(operator.or_, (Annotated[schema, Tag(f"<{name}>")] for name, schema in kinds.items()))
    return Annotated[
        union,
        Discriminator(lambda section: f"<{dict(section)['type']}>"),
        BeforeValidator(lambda given: {"type": next(iter(kinds)), **_as_section(given)}),
    ]


_DEFAULT_KIND: Any = Field(default_factory=dict, validate_default=True)


class EpisodesSettings(Section):
    id_key: str | None = "env_data_id"
    """the column that tells episodes apart"""
    end_keys: list[str] = ["done", "terminated", "truncated"]
    """the columns that end an episode"""
    step_key: str | None = None
    """a column of step numbers, in which a gap splits an episode"""


class BufferSettings(Section):
    size: Size = 100_000
    """steps"""
    storage: _one_of("storage") = _DEFAULT_KIND  # type: ignore[valid-type]
    """what [holds the rows](replay.md#storages)"""
    writer: _one_of("writer") = _DEFAULT_KIND  # type: ignore[valid-type]
    """what [picks their slots](replay.md#writers)"""
    sampler: _one_of("sampler") = _DEFAULT_KIND  # type: ignore[valid-type]
    """what [draws them](replay.md#samplers)"""
    episodes: EpisodesSettings = Field(default_factory=EpisodesSettings)
    transforms: list[Named] = []
    """applied to each sample"""
    collate: ImportPath | None = None
    """makes a sample of the rows that were drawn"""
    prefetch: Count = 0
    """batches that a thread keeps ready; a seed then no longer fixes the run"""
    pin_memory: bool = False
    """page-locks samples"""
    shared: bool = False
    """lets [several processes](replay.md#several-processes) use it"""
    load: PathText | None = None
    """a saved buffer or a [dataset](offline.md#datasets) to start from"""


class MemberSettings(BufferSettings):
    share: Fraction | None = None
    """its part of each batch"""

    @model_validator(mode="before")
    @classmethod
    def _a_dataset_stays_one(cls, given: Any) -> Any:
        is_dataset = isinstance(given, dict) and (given.get("load") or "source" in _as_section(given.get("storage")))
        return {"writer": "immutable", **given} if is_dataset else given


class ReplaySettings(BufferSettings):
    unit: _one_of("unit") = _DEFAULT_KIND  # type: ignore[valid-type]
    """what [a drawn row becomes](replay.md#units); `"transition"` follows `policy.nstep`"""
    members: list[MemberSettings] = []
    """[further buffers](replay.md#ensembles), each a dict of the other replay keys but the unit"""
