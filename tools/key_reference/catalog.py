"""Lists the schema's keys, each with its description and with who has it."""

import ast
import dataclasses
import inspect
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise
from typing import Any, Literal, get_args

from pydantic.fields import FieldInfo

from pipeline.config.algorithms import built_in_schemas
from pipeline.config.schema.env_managers import ENV_MANAGERS
from pipeline.config.schema.fields import ImportPath, Section
from pipeline.config.schema.options import config_mark, constructor_options
from pipeline.config.schema.replay import REPLAY_PARTS, EpisodesSettings, MemberSettings, PartSettings


@dataclass
class Key:
    name: str
    description: str = ""
    # By algorithm; or for an option of a replay part, by that part's type.
    fields: dict[str, FieldInfo] = field(default_factory=dict)


def all_keys() -> list[Key]:
    keys: dict[str, Key] = {}
    for algorithm, schema in built_in_schemas().items():
        for name, owner, info, description in _walk(schema, "", algorithm):
            key = keys.setdefault(name, Key(name))
            key.fields[owner] = info
            if description and key.description not in ("", description):
                raise ValueError(f"{name} has two descriptions: keep one, which covers {owner} too.")
            key.description = key.description or description
    return list(keys.values())


def is_section(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, Section)


def _walk(
    section: type[Section], prefix: str, owner: str, declared_by: type | None = None
) -> Iterator[tuple[str, str, FieldInfo, str]]:
    for name, info in section.model_fields.items():
        key, described = prefix + name, _descriptions(declared_by or section).get(name, "")
        if (
            section is MemberSettings and name not in MemberSettings.__annotations__
        ):  # The others are those of `replay` itself.
            continue
        annotation: Any = info.annotation
        if is_section(annotation) and issubclass(annotation, PartSettings):
            has_types = annotation is not EpisodesSettings
            if has_types:
                yield f"{key}.type", owner, _choice_of(list(annotation.built_in())), described
            for kind, options in annotation.built_in().items():
                part = REPLAY_PARTS[annotation.role].find(kind, key)
                rows = _walk(options, f"{key}.", kind if has_types else owner, part)
                yield from (each for each in rows if each[0] != f"{key}.type")
        elif key == "env.type":
            yield key, owner, _choice_of(list(ENV_MANAGERS.short_names)), described
        elif is_section(annotation):
            yield from _walk(annotation, f"{key}.", owner)
        else:
            yield key, owner, info, described
            for child in filter(is_section, get_args(annotation)):  # An optional section, or a list of them.
                yield from _walk(child, f"{key}.", owner)


def _choice_of(choices: list[str]) -> FieldInfo:
    literal: Any = Literal
    return FieldInfo.from_annotated_attribute(literal[tuple(choices)] | ImportPath, choices[0])


@cache
def _descriptions(section: type) -> dict[str, str]:
    """The string under each field. Read here, because pydantic would parse the source at every start."""
    found: dict[str, str] = {}
    for base in (each for each in section.__bases__ if each.__module__.startswith("pipeline.")):
        found |= _descriptions(base)
    if section.__module__ == built_in_schemas.__module__:  # It was made to change a default, and has no source.
        return found
    definition: Any = ast.parse(textwrap.dedent(inspect.getsource(section))).body[0]
    for pair in pairwise(definition.body):
        match pair:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                found[name] = " ".join(text.split())
    if dataclasses.is_dataclass(section):
        for name, option in constructor_options(section).items():
            if (mark := config_mark(option.annotation)) and mark.key:
                found[mark.key] = found[name]
    return found
