"""The kinds of value that config keys take."""

import json
import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, TypeGuard

import numpy as np
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Discriminator, Field, Tag, model_validator

from pipeline.kernel.errors import ConfigError
from pipeline.system.object_names import is_importable, name_for

_DICT_METHODS = {"items", "keys", "values", "update", "pop", "get"}


def _number(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


def storable(value: dict[str, Any]) -> dict[str, Any]:
    def plain(item: Any) -> Any:
        if isinstance(item, dict):
            if not all(isinstance(key, str) for key in item):
                raise ValueError("every key must be a string")
            if shadowing := item.keys() & _DICT_METHODS:
                raise ValueError(f"the key {min(shadowing)!r} would hide a method of the config: rename it")
            return {key: plain(child) for key, child in item.items()}
        if isinstance(item, list | tuple):
            return type(item)(map(plain, item))
        return item.item() if isinstance(item, np.generic) else item

    try:
        json.dumps(stored := plain(value))
    except TypeError as error:
        raise ValueError(f"{error}. Use numbers, strings, lists and dicts, so that config.json is complete") from None
    return dict(stored)


def named(value: object) -> object:
    """Replace a class or a function by its "module:name", and return any other value as it is."""
    return name_for(value) if callable(value) else value


def _import_path(value: object) -> object:
    value = named(value)
    if isinstance(value, str) and ":" in value and not is_importable(value):
        return value
    if not isinstance(value, str) or not all(part.isidentifier() for part in value.replace(":", ".", 1).split(".")):
        raise ValueError('expected a "module:name" string')
    if ":" not in value:
        raise ValueError(f'expected a "module:name" string, such as "{":".join(value.rsplit(".", 1))}"')
    return value


DEVICE_TYPES = ("cpu", "cuda", "mps")


def _device(value: str) -> str:
    kind, colon, index = value.partition(":")
    if kind not in DEVICE_TYPES or (colon and not index.isdigit()):
        raise ValueError("expected 'cpu', 'cuda', 'cuda:N' or 'mps'")
    return value


Count = Annotated[int, Field(ge=0), BeforeValidator(_number)]
"""The type of a key that takes an integer of at least 0."""
Size = Annotated[int, Field(ge=1), BeforeValidator(_number)]
"""The type of a key that takes an integer of at least 1."""
Real = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_number)]
"""The type of a key that takes any finite number."""
Weight = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_number)]
"""The type of a key that takes a finite number of at least 0."""
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_number)]
"""The type of a key that takes a finite number above 0."""
Fraction = Annotated[float, Field(ge=0, le=1), BeforeValidator(_number)]
"""The type of a key that takes a number in [0, 1]."""
Rate = Annotated[float, Field(gt=0, le=1), BeforeValidator(_number)]
"""The type of a key that takes a number in (0, 1]."""
Device = Annotated[str, AfterValidator(_device)]
Kwargs = Annotated[dict[str, Any], AfterValidator(storable)]
ImportPath = Annotated[str, BeforeValidator(_import_path)]
NameOrObject = Annotated[str, Field(min_length=1), BeforeValidator(named)]  # A short name, or as `ImportPath`.
PathText = Annotated[
    str, Field(min_length=1), BeforeValidator(lambda path: os.fspath(path) if isinstance(path, os.PathLike) else path)
]
PathOrFunction = Annotated[PathText, BeforeValidator(named)]
"""The type of a key that takes a path, or a function or its `"module:name"`."""


def _is_section(kind: object) -> "TypeGuard[type[Section]]":
    return isinstance(kind, type) and issubclass(kind, Section)


class Section(BaseModel):
    """A group of config keys: a pydantic model with an annotated field for each, and a nested class for each subgroup.

    A nested class `Learn` is the subgroup `learn`. A loaded config holds an `EasyDict` in each section's place.
    """

    model_config = ConfigDict(extra="forbid", defer_build=True, validate_default=True)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        inherited = {
            name: field.annotation
            for base in cls.__bases__
            for name, field in getattr(base, "model_fields", {}).items()
        }
        nested = {
            name.lower(): each for name, each in vars(cls).items() if isinstance(each, type) and name[0].isupper()
        }
        for key, section in (cls.__annotations__ | nested).items():
            if key in _DICT_METHODS:
                raise ConfigError(f"{cls.__qualname__}: the key {key!r} would hide a method of the config. Rename it.")
            parent = inherited.get(key)
            if _is_section(parent) and isinstance(section, type) and not issubclass(section, parent):
                raise ConfigError(
                    f"{section.__qualname__} must extend {parent.__qualname__}, whose keys it would lose."
                )
            if _is_section(section) and key not in vars(cls) and (key in nested or key in inherited):
                cls.__annotations__[key] = section
                setattr(cls, key, Field(default_factory=dict))

    @model_validator(mode="before")
    @classmethod
    def _schedules_keep_their_other_fields(cls, given: object) -> object:
        """Fill in a schedule that sets only some fields from the key's default schedule, if it has one."""
        if not isinstance(given, dict):
            return given
        merged = dict(given)
        for name, value in given.items():
            default = cls.model_fields[name].default if isinstance(value, dict) and name in cls.model_fields else None
            if isinstance(default, dict) and "start" in default:
                merged[name] = {
                    key: each for key, each in default.items() if key != "steps" or "fraction" not in value
                } | value
        return merged

    if TYPE_CHECKING:  # What that dict has beside its keys.

        def __contains__(self, key: str) -> bool: ...
        def __getitem__(self, key: str) -> Any: ...
        def get(self, key: str, default: object = None) -> Any: ...
        def keys(self) -> Iterable[str]: ...


class ScheduleSettings(Section):
    start: Weight
    end: Weight = 0.0
    type: Literal["linear", "exp", "cosine", "exp_decay"] = "linear"
    steps: Size | None = None
    fraction: Positive = 1.0

    @model_validator(mode="after")
    def _has_a_ratio(self) -> Self:
        if self.type == "exp" and min(self.start, self.end) <= 0:
            raise ValueError("an 'exp' schedule needs start and end above 0")
        return self


class RealSchedule(ScheduleSettings):
    start: Real
    end: Real = 0.0


# Tags appear in pydantic's error locations; the brackets tell them from keys.
BY_SHAPE = Discriminator(lambda value: "<schedule>" if isinstance(value, dict | ScheduleSettings) else "<number>")
Scheduled = Annotated[Annotated[Positive, Tag("<number>")] | Annotated[ScheduleSettings, Tag("<schedule>")], BY_SHAPE]
"""The type of a key that takes a number above 0, or a schedule. Read it with `Policy.scheduled`."""
ScheduledReal = Annotated[Annotated[Real, Tag("<number>")] | Annotated[RealSchedule, Tag("<schedule>")], BY_SHAPE]
"""The type of a key that takes any finite number, or a schedule of such numbers."""


class Named(Section):
    """A class or function, and what to call it with. The name alone will do."""

    name: ImportPath
    """The class or function to call. If it needs no arguments, it can stand in place of the whole dict."""
    kwargs: Kwargs = {}
    """The keyword arguments with which that entry's class or function is called."""

    @model_validator(mode="before")
    @classmethod
    def _from_name_alone(cls, value: object) -> object:
        return value if isinstance(value, dict) else {"name": value}
