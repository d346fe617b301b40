"""Config files as editors save them, and what is said of a broken one."""

import codecs
from pathlib import Path

import pytest

from pipeline import ConfigError, load_config
from tests.support.helpers import python

MINIMAL = 'config = dict(env=dict(id="CartPole-v1"), policy=dict(type="dqn"))\n'
ACCENTED = f'"""Réglages."""\n# Café\n{MINIMAL}config["custom"] = dict(note="""é €\nà""")\n'
SAVED_AS = {
    "UTF-8": str.encode,
    "UTF-8 with a BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16 LE": lambda text: codecs.BOM_UTF16_LE + text.encode("utf-16-le"),
    "UTF-16 BE": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "cp1252": lambda text: text.encode("cp1252"),
}


def saved(content, name="mes expériences/my café.py"):
    path = Path(name)
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def complaint(path):
    with pytest.raises(ConfigError) as raised:
        load_config(path)
    return str(raised.value)


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", SAVED_AS)
def test_a_file_means_the_same_however_it_was_saved(encoding, newline, caplog):
    path = saved(SAVED_AS[encoding](ACCENTED.replace("\n", newline)))
    assert load_config(path).custom.note == "é €\nà"
    # Only an encoding that was guessed is worth a warning.
    assert (f"{path}, line 1: this is not UTF-8" in caplog.text) == (encoding == "cp1252")


@pytest.mark.parametrize("first", ["", "#!/usr/bin/env python\r\n", "# Шиши\n"])
@pytest.mark.parametrize("name", ["cp1251", "cp1251-dos"])
def test_a_declared_encoding_is_believed(first, name, caplog):
    path = saved(f'{first}# coding: {name}\n{MINIMAL}config["custom"] = dict(note="щи")'.encode("cp1251"))
    assert (load_config(path).custom.note, caplog.text) == ("щи", "")


@pytest.mark.parametrize(("declared", "encoding"), [("ascii", "cp1252"), ("utf-8", "cp1252"), ("klingon", "utf-8")])
def test_a_wrong_declaration_is_named_with_its_line(declared, encoding, caplog):
    path = saved(f'# coding: {declared}\n{MINIMAL}config["custom"] = dict(note="é")'.encode(encoding))
    assert load_config(path).custom.note == "é"
    assert f"{path}, line 3: this is not {declared}, so the file is read as {encoding}" in caplog.text


def test_only_a_comment_at_the_top_declares_an_encoding(caplog):
    path = saved(f'{MINIMAL}# coding: cp1251\nconfig["custom"] = dict(encoding="cp1251", note="é")')
    assert (load_config(path).custom.note, caplog.text) == ("é", "")


@pytest.mark.parametrize(("mistake", "words"), [("config = dict(]", "closing parenthesis"), ("oops", "NameError")])
@pytest.mark.parametrize("encoding", SAVED_AS)
def test_the_line_of_a_mistake_is_right_in_every_encoding(encoding, mistake, words):
    path = saved(SAVED_AS[encoding](f"# Café\r\n\r\n{mistake}\r\n"))
    assert complaint(path).startswith(f"{path}, line 3: {words}")


@pytest.mark.parametrize(
    ("content", "start"),
    [
        ("if True:\nconfig = {}", ", line 2: expected an indented block"),
        ('\nfolder = "C:\\Users"', ", line 2: (unicode error)"),
        ("def rate():\n    return 1 / 0\nrate()", ", line 2: ZeroDivisionError"),
        ("\nimport absent_module", ", line 2: ModuleNotFoundError"),
        ("import json\njson.loads('{')", ", line 2: JSONDecodeError"),
        ("\n\neval('1 +')", ", line 3: SyntaxError"),
        ("import sys\nsys.exit()", ", line 2: SystemExit"),
        ("\nx = 1\0", ", line 2: this has a null byte"),
        (MINIMAL.encode("utf-16-le"), ", line 1: this has a null byte"),
        (f"\n{MINIMAL}".encode("utf-16")[:-1], ", line 2: this has a null byte"),
        ("cfg = {}", " must define `config`"),
    ],
)
def test_a_broken_file_is_named_with_its_line(content, start):
    path = saved(content)
    assert complaint(path).startswith(f"{path}{start}")


@pytest.mark.parametrize("mistake", ["rate = (]", "rate = 1 / 0"])
def test_a_mistake_in_a_module_beside_the_file_names_both(mistake):
    module, path = saved(f"\n\n{mistake}", "mine/broken_rates.py"), saved("\nimport broken_rates", "mine/first.py")
    assert complaint(path).startswith(f"{path}, line 2: {module.resolve()}, line 3: ")


def test_a_file_runs_as_a_module_but_not_as_the_main_one():
    path = saved(
        "from __future__ import annotations\n"
        "from dataclasses import dataclass\n"
        "from easydict import EasyDict\n"
        "@dataclass\n"
        "class Place:\n"
        "    file: str\n"
        f"{MINIMAL}"
        "config = EasyDict(config, custom=vars(Place(__file__)))\n"
        "if __name__ == '__main__':\n"
        "    config = None\n"
    )
    assert load_config(path).custom.file == str(path)


@pytest.mark.long
def test_the_command_exits_with_2_and_no_traceback():
    path = saved("# Café\r\nconfig = oops\r\n".encode("utf-16"))
    done = python("-m", "pipeline", "check", path)
    assert (done.returncode, done.stderr) == (2, f"Error: {path}, line 2: NameError: name 'oops' is not defined\n")


def test_a_file_may_load_another():
    base = saved(MINIMAL, "base.py")
    path = saved(f"from pipeline import load_config\nconfig = load_config('{base}', ['seed=7'])")
    assert load_config(path).seed == 7
