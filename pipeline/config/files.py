"""Runs a config file, however an editor saved it, and names the line at which it fails."""

import codecs
import io
import sys
import tokenize
import traceback
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from pipeline.kernel.errors import ConfigError, log
from pipeline.system.imports import make_importable

# Python refuses these, but PowerShell's `>` writes UTF-16. UTF-32's mark begins with UTF-16's, so it comes first.
_WIDE = {"utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)}
_MODULE_NAME = "<run_path>"  # As under runpy. No one can import it, so its classes are pickled by value.


def config_in(path: Path) -> Mapping[str, Any]:
    make_importable(path.resolve().parent)
    source = read_source(path)
    try:
        namespace = _run(source, path)
    except Exception as error:
        raise ConfigError(_explain(error, path)) from error
    except SystemExit as stop:
        if type(stop) is not SystemExit:  # A signal.
            raise
        raise ConfigError(
            f"{_explain(stop, path)}. A config must not exit: put that under `if __name__ == '__main__':`."
        ) from stop
    config = namespace.get("config")
    if not isinstance(config, Mapping):
        raise ConfigError(
            f"{path} must define `config` as a dict, such as "
            'config = dict(env=dict(id="CartPole-v1"), policy=dict(type="ppo")).'
        )
    return config


def read_source(path: Path) -> str:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise ConfigError(f"{path} can't be read: {error.strerror}.") from error
    encoding = _encoding_of(content, path)
    try:
        source = content.decode(encoding)
    except UnicodeDecodeError as error:
        where = _place(path, error.object[: error.start].decode(encoding, "replace"))
        if not encoding.startswith("utf-8"):
            raise ConfigError(f"{where}: this is not valid {encoding}. Save the file as UTF-8.") from None
        log.warning(f"{where}: this is not UTF-8, so the file is read as Windows-1252. Save it as UTF-8.")
        source = content.removeprefix(codecs.BOM_UTF8).decode("cp1252", "replace")
    if "\0" in source:
        raise ConfigError(f"{_place(path, source[: source.index(chr(0))])}: this has a null byte. Save it as UTF-8.")
    return source


def _encoding_of(content: bytes, path: Path) -> str:
    for encoding, marks in _WIDE.items():
        if content.startswith(marks):
            return encoding
    # Stray bytes would make tokenize give up before it has looked for a `coding:` comment.
    lines = io.BytesIO(content.decode(errors="replace").encode())
    try:
        return tokenize.detect_encoding(lines.readline)[0]
    except SyntaxError as error:
        where = _place(path, content.partition(b"coding")[0].decode(errors="replace"))
        raise ConfigError(f"{where}: {error.msg}. Remove that comment, and save the file as UTF-8.") from None


def _place(path: Path, text_before: str) -> str:
    line = text_before.count("\n") + 1
    return f"{path}, line {line}"


def _run(source: str, path: Path) -> dict[str, Any]:
    module, outer = ModuleType(_MODULE_NAME), sys.modules.get(_MODULE_NAME)
    module.__file__ = str(path)
    sys.modules[_MODULE_NAME] = module  # Dataclasses look for their module.
    try:
        exec(compile(source, str(path), "exec", dont_inherit=True), vars(module))
    finally:
        del sys.modules[_MODULE_NAME]
        if outer is not None:  # One config file is loading another.
            sys.modules[_MODULE_NAME] = outer
    return vars(module)


def _explain(error: BaseException, path: Path) -> str:
    """The file's own line, and then the line in a module beside it, if the error arose there."""
    frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    own = [(file, line) for file, line in frames if file == str(path)]
    beside = [(file, line) for file, line in frames if file != str(path) and Path(file).parent == path.resolve().parent]
    places, problem = own[-1:] + beside[-1:], f"{type(error).__name__}: {error}".removesuffix(": ")
    if isinstance(error, SyntaxError) and error.lineno and error.filename and not error.filename.startswith("<"):
        places, problem = [*own[-1:], (error.filename, error.lineno)], f"{error.msg}."
    return ": ".join([*([f"{file}, line {line}" for file, line in places] or [str(path)]), problem])
