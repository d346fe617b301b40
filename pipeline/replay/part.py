"""The base class of a buffer's parts: its storage, writer, sampler, unit and `Episodes`."""

import dataclasses
import inspect
from functools import cache
from typing import Any, ClassVar, Self

from pydantic import ConfigDict, TypeAdapter, ValidationError

from pipeline.config.schema.options import constructor_options, has_limits
from pipeline.config.schema.replay import REPLAY_PARTS
from pipeline.config.validated import Config
from pipeline.kernel.errors import UsageError

CUSTOM = "custom"


@dataclasses.dataclass(eq=False)
class BufferPart:
    """A part's options are its constructor's arguments, usually dataclass fields, and also its keys in a config.

    A buffer works with a part that it builds anew from those options, so one instance can be given to many.
    """

    role: ClassVar[str]  # Its argument of `ReplayBuffer`.
    kind: ClassVar[str] = CUSTOM  # The short name of the built-in part that it is or extends.
    unsaved_options: ClassVar[tuple[str, ...]] = ()  # These say where one buffer lies, and not what it is like.

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if hasattr(cls, "role") and (short_name := REPLAY_PARTS[cls.role].short_name_of(cls)):
            cls.kind = short_name

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        part = super().__new__(cls)
        # For options that a constructor keeps under another name. Using `vars` would slow each access to an attribute.
        object.__setattr__(part, "_arguments", (args, kwargs))
        return part

    def __post_init__(self) -> None:
        """Refuse options outside the ranges and choices that their annotations give."""
        cls: type = type(self)
        for name, adapter in _limited_fields(cls).items():
            try:
                setattr(self, name, adapter.validate_python(value := getattr(self, name)))
            except ValidationError as error:
                problem = error.errors()[0]
                wanted = problem["msg"].removeprefix("Value error, ").replace("Input should be", "it must be")
                if problem["type"].startswith("int_"):
                    wanted = "it must be a whole number"
                elif problem["type"] == "greater_than_equal":
                    wanted = f"it must be {problem['ctx']['ge']:g} or more"
                raise UsageError(f"{type(self).__name__}: got {name}={value!r}, but {wanted}.") from None

    @classmethod
    def from_config(cls, cfg: Config, /, **options: Any) -> Self:
        """Build the part from the options in its section. Override this to take some from elsewhere in the config."""
        return cls(**options)

    @classmethod
    def is_built_in(cls) -> bool:
        return cls.__module__.startswith(f"{__package__}.")

    @classmethod
    def type_name(cls) -> str:
        """Return the `type` that names this class in a config."""
        return cls.kind if cls.is_built_in() else REPLAY_PARTS[cls.role].name_of(cls)

    def unused_copy(self) -> Self:
        return type(self)(**self._options())

    def describe(self) -> dict[str, Any]:
        """Return the type and the options with which a saved or copied buffer builds this part again."""
        options = {name: value for name, value in self._options().items() if name not in self.unsaved_options}
        return {"type": self.type_name(), **options}

    def structure(self) -> dict[str, Any]:
        """Return the options that shape what the part stores. A stored state serves only the same ones."""
        return {"type": self.kind}

    def _options(self) -> dict[str, Any]:
        args, kwargs = vars(self)["_arguments"]
        given = inspect.signature(type(self).__init__).bind_partial(self, *args).arguments | kwargs
        kept = given | vars(self)
        return {name: kept[name] for name in constructor_options(type(self)) if name in kept}


@dataclasses.dataclass(eq=False)
class StatefulPart(BufferPart):
    """A part that may keep state in attributes of its own, beside what it keeps in the buffer's arrays."""

    def state_dict(self) -> Any:
        """Return the state that checkpoints, saved buffers and copies hold for this part."""

    def load_state_dict(self, state: Any) -> None:
        """Take back the result of `state_dict`."""


@cache
def _limited_fields(cls: type) -> dict[str, TypeAdapter[Any]]:
    dataclass = next(each for each in cls.__mro__ if "__dataclass_fields__" in vars(each))
    fields = {field.name for field in dataclasses.fields(dataclass)}
    options = {name: each.annotation for name, each in constructor_options(dataclass).items() if name in fields}
    settings = ConfigDict(arbitrary_types_allowed=True)
    return {
        name: TypeAdapter(annotation, config=settings) for name, annotation in options.items() if has_limits(annotation)
    }
