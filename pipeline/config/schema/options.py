"""Reads a class's options from its constructor, so that they are declared once, for Python and for configs alike."""

import dataclasses
import inspect
import sys
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin

from pydantic import Field

REQUIRED = inspect.Parameter.empty


class Option(NamedTuple):
    annotation: Any
    default: object


@dataclasses.dataclass(frozen=True, eq=False)
class InConfig:
    """Marks, inside `Annotated`, an option that a config gives otherwise than Python does."""

    annotation: object  # None if a config does not give it.
    default: object = REQUIRED  # If left out, the constructor's.
    key: str | None = None  # If left out, the argument's name.


def constructor_options(cls: type, positional: int = 0) -> dict[str, Option]:
    """Return the arguments that a class takes by keyword, with those that `**kwargs` hands to its parents.

    The first `positional` arguments of each constructor are left out.
    """
    options: dict[str, Option] = {}
    for owner in cls.__mro__[:-1]:
        if "__init__" not in vars(owner):
            continue
        parameters = list(inspect.signature(vars(owner)["__init__"]).parameters.values())[1:]
        for index, each in enumerate(parameters):
            if each.kind is each.KEYWORD_ONLY or (each.kind is each.POSITIONAL_OR_KEYWORD and index >= positional):
                options.setdefault(each.name, Option(_evaluated(each.annotation, owner), _default(each, owner)))
        if not any(each.kind is each.VAR_KEYWORD for each in parameters):
            break
    return options


def config_fields(options: dict[str, Option]) -> dict[str, Any]:
    """Turn options into the fields of `pydantic.create_model`."""
    fields = {}
    for name, (annotation, default) in options.items():
        if mark := config_mark(annotation):
            name, annotation = mark.key or name, mark.annotation
            default = default if mark.default is REQUIRED else mark.default
        if annotation is not None:
            fields[name] = (annotation, Field() if default is REQUIRED else Field(default))
    return fields


def config_mark(annotation: object) -> InConfig | None:
    return next((each for each in getattr(annotation, "__metadata__", ()) if isinstance(each, InConfig)), None)


def has_limits(annotation: object) -> bool:
    """Tell whether an annotation gives a range or choices that hold in Python too, and not only a type."""
    if config_mark(annotation):
        return has_limits(get_args(annotation)[0]) or len(get_args(annotation)) > 2
    return get_origin(annotation) in (Annotated, Literal) or any(map(has_limits, get_args(annotation)))


def _evaluated(annotation: object, owner: type) -> object:
    if not isinstance(annotation, str):
        return Any if annotation is inspect.Parameter.empty else annotation
    for base in owner.__mro__:  # A dataclass's constructor also has the fields of parents from other modules.
        module = sys.modules.get(base.__module__)
        try:
            return eval(annotation, vars(module) if module else {})  # As `typing.get_type_hints` does.
        except (NameError, AttributeError, TypeError):
            continue
    return Any  # It is imported only for type checkers.


def _default(parameter: inspect.Parameter, owner: type) -> object:
    field = vars(owner).get("__dataclass_fields__", {}).get(parameter.name)
    return (
        parameter.default if field is None or field.default_factory is dataclasses.MISSING else field.default_factory()
    )
