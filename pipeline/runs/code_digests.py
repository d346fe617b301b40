"""Checksums of the user's code that a run names, by which a later change to an env, a network or a loss is noticed.

They follow the source: a definition, the names that it uses in its file, and what those import from other files of the
user's. Comments, formatting and unrelated definitions do not count.
"""

import ast
import hashlib
import importlib.util
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from pipeline.system.code_locations import is_installed, is_rlpipes
from pipeline.system.object_names import CONFIG_FILE

Digests = dict[str, dict[str, str]]  # For each config key, the checksum of each "file.py: name" that it leads to.
_NAME = re.compile(r"([\w.<>]+):(\w+)[\w.<>#]*")
_DEFINITIONS = (ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


def code_digests(config: Mapping[str, object], config_file: str | Path | None) -> Digests:
    """Return the checksums behind each "module:name" in a config, as far as this process has imported them."""
    digests: Digests = {}
    files: dict[str, list[ast.stmt]] = {}
    for key, text in _strings(config, ""):
        if match := _NAME.fullmatch(text):
            module = match[1]
            file = config_file if module.startswith((CONFIG_FILE, "<run_path>")) else _file_of(module)
            _add(digests.setdefault(key, {}), files, file, module, match[2])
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


def _add(
    found: dict[str, str], files: dict[str, list[ast.stmt]], file: str | Path | None, module: str, name: str
) -> None:
    if file is None or (label := f"{Path(file).name}: {name}") in found:
        return
    if str(file) not in files:
        files[str(file)] = _users_statements(Path(file))
    statements = [each for each in files[str(file)] if name in _bound_by(each)]
    if not statements:
        return
    source = "\n".join(ast.unparse(each) for each in statements if not isinstance(each, ast.Import | ast.ImportFrom))
    found[label] = hashlib.sha256(source.encode()).hexdigest()[:16]
    for statement in statements:
        is_import = isinstance(statement, ast.Import | ast.ImportFrom)
        for node in ast.walk(statement):
            if isinstance(node, ast.Name):
                _add(found, files, file, module, node.id)
            elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):  # Perhaps `module.name`.
                for imported in _imported_as(files[str(file)], module, node.value.id):
                    _add(found, files, _file_of(imported), imported, node.attr)
        for imported in _imported_as([statement], module, name) if is_import else ():
            home, _, original = imported.rpartition(".")
            _add(found, files, _file_of(home), home, original)


def _imported_as(statements: list[ast.stmt], module: str, name: str) -> Iterator[str]:
    """Yield the dotted name of what these statements of a module import under this name."""
    for statement in statements:
        if isinstance(statement, ast.Import):
            yield from (each.name for each in statement.names if (each.asname or each.name) == name)
        elif isinstance(statement, ast.ImportFrom):
            package = getattr(sys.modules.get(module), "__package__", None)
            with suppress(ImportError):
                home = importlib.util.resolve_name("." * statement.level + (statement.module or ""), package)
                yield from (f"{home}.{each.name}" for each in statement.names if (each.asname or each.name) == name)


def _bound_by(statement: ast.stmt) -> set[str]:
    if isinstance(statement, _DEFINITIONS):
        return {statement.name}
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return {each.asname or each.name for each in statement.names}
    nodes = ast.walk(statement) if isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign) else ()
    return {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}


def _users_statements(file: Path) -> list[ast.stmt]:
    with suppress(OSError, SyntaxError, ValueError):
        if not (is_installed(file) or is_rlpipes(file)):
            return ast.parse(file.read_bytes()).body
    return []


def _file_of(module: str) -> str | None:
    return getattr(sys.modules.get(module), "__dict__", {}).get("__file__")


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
