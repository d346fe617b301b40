"""Checksums of the user's code that a run names, by which a later change to an env, a network or a loss is noticed.

They follow the source: a definition, the names that it uses in its file, and what those import from other files of the
user's. Comments, formatting and unrelated definitions do not count.
"""

import ast
import hashlib
import importlib.util
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from importlib.machinery import PathFinder
from pathlib import Path

from pipeline.system.code_locations import is_installed, is_rlpipes
from pipeline.system.object_names import CONFIG_FILE

Digests = dict[str, dict[str, str]]  # For each config key, the checksum of each "file.py: name" that it leads to.
_NAME = re.compile(r"([\w.<>]+):(\w+|<lambda>)[\w.<>#]*")
_DEFINITIONS = (ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)
_IMPORTS, _USES = (ast.Import, ast.ImportFrom), (ast.Name, ast.Attribute)
_MOST_PARTS = 8


def code_digests(config: Mapping[str, object], config_file: str | Path | None) -> Digests:
    """Return the checksums behind each "module:name" in a config. It imports nothing."""
    digests: Digests = {}
    sources = cache(partial(_Source, config_file))
    for key, text in _strings(config, ""):
        if match := _NAME.fullmatch(text):
            _add(digests.setdefault(key, {}), sources, match[1], match[2])
    return {key: each for key, each in digests.items() if each}


def changed_code(then: Digests, now: Digests) -> dict[str, list[str]]:
    """Map each config key whose code has changed to the definitions that have."""
    changed = {
        key: [name for name, digest in old.items() if now.get(key, {}).get(name, digest) != digest]
        for key, old in then.items()
    }
    return {key: names for key, names in changed.items() if names}


def describe_changes(changed: Mapping[str, list[str]]) -> str:
    return "; ".join(f"{key} ({', '.join(names)})" for key, names in changed.items())


class _Source:
    """A module's file, with its statements if it is the user's own."""

    def __init__(self, config_file: str | Path | None, module: str) -> None:
        file = config_file if module.startswith((CONFIG_FILE, "<run_path>")) else _file_of(module)
        self.file, self.statements = Path(file or ""), list[ast.stmt]()
        self._package = module if self.file.stem == "__init__" else module.rpartition(".")[0]
        with suppress(OSError, SyntaxError, ValueError):
            if file and not (is_installed(self.file) or is_rlpipes(self.file)):
                self.statements = ast.parse(self.file.read_bytes()).body
        self._imports = [node for each in self.statements for node in ast.walk(each) if isinstance(node, _IMPORTS)]

    def definitions(self, name: str) -> list[ast.AST]:
        """List the statements that give this name its value or change that, or for "<lambda>", the lambdas."""
        if name == "<lambda>":
            outside = (each for each in self.statements if not isinstance(each, _DEFINITIONS))
            return [node for each in outside for node in ast.walk(each) if isinstance(node, ast.Lambda)]
        return [part for each in self.statements for part in _setting(each, name)]

    def imported_as(self, name: str) -> Iterator[str]:
        """Yield the dotted names that this name may have been imported from, anywhere in the file."""
        for statement in self._imports:
            for each in statement.names:
                if isinstance(statement, ast.Import):
                    if (each.asname or each.name.partition(".")[0]) == name:
                        yield each.name if each.asname else name
                elif each.name == "*" or (each.asname or each.name) == name:
                    with suppress(ImportError):
                        home = importlib.util.resolve_name(
                            "." * statement.level + (statement.module or ""), self._package
                        )
                        yield f"{home}.{name if each.name == '*' else each.name}"


def _add(found: dict[str, str], sources: Callable[[str], _Source], module: str, dotted: str) -> None:
    """Add what a name in a module leads to. Its further parts count if it is a module itself."""
    pending, seen = [(module, dotted)], set[tuple[str, str]]()
    while pending:
        module, dotted = pending.pop()
        name, _, rest = dotted.partition(".")
        if (module, dotted) in seen or not (source := sources(module)).statements:
            continue
        seen.add((module, dotted))
        if definitions := source.definitions(name):
            text = "\n".join(map(ast.unparse, definitions))
            found[f"{source.file.name}: {name}"] = hashlib.sha256(text.encode()).hexdigest()[:16]
            used = (ast.unparse(node) for each in definitions for node in ast.walk(each) if isinstance(node, _USES))
            pending += [(module, each) for each in used if re.fullmatch(r"[\w.]+", each)]
        for imported in source.imported_as(name):
            parts = f"{imported}.{rest}".strip(".").split(".")[:_MOST_PARTS]
            pending += [(".".join(parts[:cut]), ".".join(parts[cut:])) for cut in range(1, len(parts))]


def _setting(statement: ast.stmt, name: str) -> Iterator[ast.stmt]:
    if isinstance(statement, _DEFINITIONS):
        yield from [statement] * (statement.name == name)
    elif isinstance(statement, ast.If | ast.Try | ast.With | ast.For):
        if "__name__" not in ast.unparse(getattr(statement, "test", ast.Constant(0))):  # Not the script's own part.
            inner = [*statement.body, *getattr(statement, "orelse", ())]
            yield from (part for each in inner for part in _setting(each, name))
    elif isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign):
        targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
        yield from [statement] * any(getattr(node, "id", None) == name for each in targets for node in ast.walk(each))
    elif isinstance(statement, ast.Expr) and re.match(rf"{name}\.(update|append|extend)\(", ast.unparse(statement)):
        yield statement


def _file_of(module: str) -> str | None:
    """Find a module's file, which this process may never import if only its env workers do."""
    if module in sys.modules:
        return getattr(sys.modules[module], "__dict__", {}).get("__file__")
    folders, spec = None, None
    for part in module.split("."):
        if (spec := PathFinder.find_spec(part, folders)) is None:
            return None
        folders = [
            str(each)
            for each in getattr(spec.submodule_search_locations, "_path", spec.submodule_search_locations) or ()
        ]
    return None if spec is None else spec.origin


def _strings(value: object, key: str) -> Iterator[tuple[str, str]]:
    """Yield each string in a config with its key. A list's entries share the list's key."""
    if isinstance(value, Mapping):
        for name, child in value.items():
            yield from _strings(child, f"{key}.{name}" if key else name)
    elif isinstance(value, list | tuple):
        for child in value:
            yield from ((key, text) for _, text in _strings(child, key))
    elif isinstance(value, str):
        yield key, value
