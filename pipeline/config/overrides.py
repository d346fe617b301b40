"""`dotted.key=value` overrides."""

import ast
from collections.abc import Iterable, Mapping
from typing import Any

from pipeline.config.schema.common import EnvSettings
from pipeline.config.schema.env_managers import ENV_MANAGERS
from pipeline.config.schema.replay import REPLAY_PARTS
from pipeline.kernel.errors import ConfigError

Overrides = Iterable[str] | Mapping[str, Any]

_WORDS = {"true": True, "false": False, "none": None, "null": None, "inf": float("inf")}
_TEXT_KEYS = ("run_dir", "env.id", "replay.load", "replay.storage.path")  # run_dir=1e3 names a folder.


class _BareWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.Constant:
        return ast.Constant(_WORDS.get(node.id.lower(), node.id))

    def visit_Call(self, node: ast.Call) -> ast.AST:
        """Read `dict(key=value)`, as a config file writes it."""
        if not (isinstance(node.func, ast.Name) and node.func.id == "dict") or node.args:
            return self.generic_visit(node)
        keys: list[ast.expr | None] = [ast.Constant(each.arg) if each.arg else None for each in node.keywords]
        return ast.Dict(keys, [self.visit(each.value) for each in node.keywords])


def parse_value(text: str) -> object:
    """Parse a Python or JSON literal, in which strings need no quotes. Any other text is returned as a string."""
    try:
        return ast.literal_eval(_BareWords().visit(ast.parse(text.strip(), mode="eval")))
    except (SyntaxError, ValueError, TypeError):
        return text


def keys_and_values(overrides: Overrides) -> Iterable[tuple[str, object]]:
    """Return the dotted key and the value of each override, in order."""
    if isinstance(overrides, Mapping):
        return overrides.items()
    return map(_split, [overrides] if isinstance(overrides, str) else overrides)


def apply_overrides(config: dict[str, Any], overrides: Overrides) -> None:
    """Set these dotted keys in a config of nested dicts, in place. A number leads into a list of dicts."""
    for key, value in keys_and_values(overrides):
        *parents, name = key.split(".")
        section: Any = config
        for depth, parent in enumerate(parents, 1):
            slot = _slot(section, parent, key)
            child = section[slot] if isinstance(section, list) else section.get(slot, {})
            if parents[0] == "replay" and parent in REPLAY_PARTS and isinstance(child, str | type):
                child = {"type": child}
            section[slot] = list(child) if isinstance(child, tuple) else child
            section = section[slot]
            if not (isinstance(section, dict) or _is_list_of_sections(section)):
                owner = ".".join(parents[:depth])
                raise ConfigError(
                    f"{key}: {owner} is {section!r}, which has no keys. "
                    f"Replace it whole, as in '{owner}={{{name}: ...}}'."
                )
        if key == "env.type" and _leaves_own_manager(section.get("type"), value):
            for option in section.keys() - EnvSettings.model_fields.keys():  # No override could remove them.
                del section[option]
        section[_slot(section, name, key)] = value
        # A schedule's length is given one way or the other, and the override has the last word.
        if name == "fraction" and parents[:1] in (["policy"], ["replay"]) and "kwargs" not in parents:
            section.pop("steps", None)


def _is_list_of_sections(value: object) -> bool:
    return isinstance(value, list) and any(isinstance(each, dict) for each in value)


def _slot(section: object, name: str, key: str) -> Any:
    """Return a dict's key as it is, and a list's as a checked index."""
    if not isinstance(section, list):
        return name
    if name not in map(str, range(len(section))):
        raise ConfigError(
            f"{key}: a list's entries go by their numbers, from 0 to {len(section) - 1}, not by {name!r}."
        )
    return int(name)


def _leaves_own_manager(before: object, now: object) -> bool:
    return (isinstance(before, type) or ":" in str(before)) and str(now) in ENV_MANAGERS.short_names


def _split(override: str) -> tuple[str, object]:
    key, equals, text = override.partition("=")
    key = key.strip()
    if not equals or not all(key.split(".")):
        raise ConfigError(
            f"{override!r} is not an override. Write dotted.key=value with no spaces, as in policy.learn.lr=3e-4."
        )
    return key, text if key in _TEXT_KEYS else parse_value(text)
