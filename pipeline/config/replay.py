"""The keys of the `replay` section. docs/replay.md explains them."""

import operator
from functools import reduce
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Discriminator, Field, StrictBool, Tag, model_validator

from pipeline.config.fields import (
    BY_SHAPE,
    Count,
    Device,
    Fraction,
    ImportPath,
    Named,
    PathText,
    Positive,
    Schedule,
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


class OnDevice(Kind):
    device: Device | Literal["auto"] = "auto"


class Tensors(Kind):
    source: PathText


class Items(Kind):
    device: Device = "cpu"


class LazyStack(Kind):
    stack_dim: Count = 0


class RoundRobin(Kind):
    track_generations: bool = False


class MaxValue(Kind):
    rank_key: str = "reward"
    reduction: Literal["sum", "mean", "median", "min", "max"] = "sum"


class WithoutReplacement(Kind):
    shuffle: bool = True
    drop_last: bool = False


class Consuming(Kind):
    max_sample_count: Size = 1


class BetaSchedule(Schedule):
    start: Weight = 0.4
    end: Weight = 1.0


class Prioritized(Kind):
    alpha: Weight = 0.6
    beta: Annotated[Annotated[Weight, Tag("<number>")] | Annotated[BetaSchedule, Tag("<schedule>")], BY_SHAPE] = Field(
        default_factory=BetaSchedule
    )
    eps: Positive = 1e-8
    priority_key: str = "td_error"
    reduction: Literal["max", "min", "mean", "median"] = "max"
    normalize: Literal["buffer", "batch"] = "buffer"


class Slices(Kind):
    slice_len: Size | None = None
    num_slices: Size | None = None
    strict_length: bool = True
    span: Annotated[
        list[Overhang], BeforeValidator(lambda span: span if isinstance(span, list | tuple) else [span, span])
    ] = [False, False]
    pad: bool = False
    layout: Layout = "flat"


class Slice(Slices):
    by: Literal["window", "episode"] = "window"


class SliceWithoutReplacement(Slices, WithoutReplacement):
    pass


class PrioritizedSlice(Slices, Prioritized):
    pass


class NStep(Kind):
    steps: Size | None = None


class Sequence(Kind):
    length: Size
    burn_in: Count = 0
    bootstrap: Count = 0
    dilation: Size = 1
    boundary: Literal["pad", "stop", "include_reset"] = "pad"
    layout: Layout = "flat"


KINDS: dict[str, dict[str, type[Section]]] = {  # The first of each is the default.
    "storage": {
        "array": Kind,
        "memmap": Memmap,
        "device": OnDevice,
        "tensors": Tensors,
        "list": Items,
        "lazy_stack": LazyStack,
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
    "unit": {"transition": Kind, "nstep": NStep, "sequence": Sequence},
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


class Episodes(Section):
    id_key: str | None = "env_data_id"
    end_keys: list[str] = ["done", "terminated", "truncated"]
    step_key: str | None = None


class Buffer(Section):
    size: Size = 100_000
    storage: _one_of("storage") = _DEFAULT_KIND  # type: ignore[valid-type]
    writer: _one_of("writer") = _DEFAULT_KIND  # type: ignore[valid-type]
    sampler: _one_of("sampler") = _DEFAULT_KIND  # type: ignore[valid-type]
    episodes: Episodes = Field(default_factory=Episodes)
    transforms: list[Named] = []
    collate: ImportPath | None = None
    prefetch: Count = 0
    pin_memory: bool = False
    shared: bool = False
    load: PathText | None = None


class Member(Buffer):
    share: Fraction | None = None

    @model_validator(mode="before")
    @classmethod
    def _a_dataset_stays_one(cls, given: Any) -> Any:
        is_dataset = isinstance(given, dict) and (given.get("load") or "source" in _as_section(given.get("storage")))
        return {"writer": "immutable", **given} if is_dataset else given


class Replay(Buffer):
    unit: _one_of("unit") = _DEFAULT_KIND  # type: ignore[valid-type]
    members: list[Member] = []
