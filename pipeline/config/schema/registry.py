"""Finds the class that a `type` key names, and checks a section against that class's options."""

import difflib
import inspect
import pkgutil
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

from pydantic import ConfigDict, ValidationInfo, create_model
from pydantic_core import PydanticCustomError

from pipeline.config.schema.fields import Section, named, storable
from pipeline.config.schema.options import config_fields, constructor_options
from pipeline.kernel.errors import ConfigError
from pipeline.system.imports import import_object
from pipeline.system.object_names import is_importable, name_for

# The validation context of a stored config. That was checked when its run began, so users' classes are not imported.
STORED = "stored"
# Stands for a section's key in a message, because a validator does not know where its section lies.
HERE = "<key>"


@dataclass(frozen=True, eq=False)
class Registry:
    """The classes that can fill one role: those with a short name, and any other subclass of `base`.

    Classes are given as "module:Class", and imported when they are needed. The first short name is the default.
    """

    base: str
    short_names: Mapping[str, str]

    @property
    def default(self) -> str:
        return next(iter(self.short_names))

    @property
    def base_class(self) -> type:
        base: type = pkgutil.resolve_name(self.base)
        return base

    def name_of(self, cls: type) -> str:
        """Return the class's short name, or else its "module:Class"."""
        return self.short_name_of(cls) or name_for(cls)

    def short_name_of(self, cls: type) -> str | None:
        path = f"{cls.__module__}:{cls.__qualname__}"
        return next((name for name, each in self.short_names.items() if each == path), None)

    def kind_of(self, cls: type) -> str | None:
        """Return the short name of the class, or of its nearest parent that has one."""
        return next(filter(None, map(self.short_name_of, cls.__mro__)), None)

    def checked_name(self, given: object, key: str) -> str:
        """Return the name of a type that is given as a name or as a class. Nothing is imported."""
        name = self.name_of(given) if isinstance(given, type) else named(given)
        if isinstance(name, str) and name.startswith("{"):
            raise ConfigError(f"{key}: can't read {name}. Inside braces, quote a class's name: {{type: 'mine:Class'}}.")
        if not isinstance(name, str):
            raise ConfigError(
                f'{key}: got {given!r}, but expected a short name, "module:Class" or a class, with its options as keys.'
            )
        if name not in self.short_names and ":" not in name:
            raise ConfigError(
                f"{key}: got {name!r}. Did you mean {closest(name, self.short_names)!r}? Name a class of your own "
                f'as "module:Class". The choices are: {", ".join(self.short_names)}.'
            )
        return name

    def find(self, name: str, key: str) -> type:
        """Import the class of this name. `key` is the config key that holds the name."""
        # A short name is rlpipe's own, wherever it was read, so the rule for stored names does not judge it.
        found = pkgutil.resolve_name(self.short_names[name]) if name in self.short_names else import_object(name, key)
        return self.checked_class(found, name, key)

    def is_put_off(self, name: str, info: ValidationInfo) -> bool:
        """Tell whether a class's options are left unchecked until it is built.

        That is so in a stored config, and while a resume has not yet run the script or config file that defines it.
        """
        if name in self.short_names or (is_importable(name) and not is_stored(info)):
            return False
        if not is_stored(info):
            with suppress(ConfigError):
                return import_object(name, HERE) is None
        return True

    def checked_class(self, found: object, name: str, key: str) -> type:
        if not (isinstance(found, type) and issubclass(found, self.base_class)):
            package = ".".join(self.base.split(".")[:2])
            raise ConfigError(f"{key}: {name} is not a subclass of {package}.{self.base_class.__name__}.")
        if inspect.isabstract(found):
            lacking = ", ".join(sorted(vars(found)["__abstractmethods__"]))
            raise ConfigError(f"{key}: {name} can't be built until it defines {lacking}.")
        return found


@cache
def section_with_options(
    base: type[Section], cls: type, positional: int = 0, without: tuple[str, ...] = ()
) -> type[Section]:
    """Extend a section by a key for each option of a class that it does not have yet."""
    fields = config_fields(constructor_options(cls, positional))
    own = {name: field for name, field in fields.items() if name not in (*base.model_fields, *without)}
    settings = ConfigDict(arbitrary_types_allowed=True, protected_namespaces=())
    return create_model(cls.__name__, __base__=base, __cls_kwargs__=dict(settings), **own)


def check_storable(section: Section, names: Iterable[str]) -> None:
    for name in names:
        try:
            storable(section.model_dump(include={name}, warnings=False))
        except ValueError as error:
            raise worded(f"{HERE}.{name}: {error}.") from None


def explain_unknown_option(option: str, name: str, cls: type, own: Collection[str]) -> str:
    """Word the refusal of a key that is none of the `own` options of a user's class."""
    users = [each for each in cls.__mro__ if not each.__module__.startswith("pipeline.")]
    if any(option in inspect.get_annotations(each) for each in users):
        return f"{HERE}.{option}: the constructor of {name} does not take it. Is the class missing @dataclass?"
    listed = f"Did you mean {HERE}.{closest(option, own)}? It has: {', '.join(own)}." if own else "It has none."
    return f"{HERE}.{option}: {name} has no such option. {listed}"


def is_stored(info: ValidationInfo) -> bool:
    return bool(info.context == STORED)


def worded(message: object) -> PydanticCustomError:
    """Return a validation error whose message is shown as it is, with the section's key in place of `HERE`."""
    return PydanticCustomError("worded", "{message}", {"message": str(message)})


def closest(word: str, choices: Iterable[str]) -> str:
    return difflib.get_close_matches(word.lower(), list(choices), n=1, cutoff=0)[0]
