"""Reads the value of a `key=value` override, and says where that differs from what was typed."""

import ast
import re
import reprlib
import warnings
from typing import NamedTuple

_WORDS = {"true": True, "false": False, "none": None, "null": None, "inf": float("inf")}
_QUOTED_WINDOWS_PATH = re.compile(r"""(?<![\w\\'"])(['"])((?:[A-Za-z]:|\.{1,2})\\(?!\\)[^'"]*)\1""")
_ONE_STRING = re.compile(r"""[rRuU]?(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|'{3}.*'{3}|"{3}.*"{3})""", re.DOTALL)
# Such as 12, 1_000, 0.5, 2.0 and 3e-4; but not 1.10, 00, 2024_01_02, 0x1f or the commit 123e456.
_PLAIN_NUMBER = re.compile(r"(0|[1-9]\d*|[1-9]\d{0,2}(_\d{3})+)?(\.(0|\d*[1-9])?)?([eE]([-+]\d+|\d\d?))?")


class TypedValue(NamedTuple):
    value: object
    surprises: list[str]  # How the value differs from the text in ways that the user may not expect.


def parse_value(text: str, *, is_free_form: bool = True) -> TypedValue:
    """Parse a Python or JSON literal, in which strings need no quotes. Any other text stays as it was typed.

    The schema does not know the type of a free-form key, so there any reading that loses text is a surprise.
    """
    source = _QUOTED_WINDOWS_PATH.sub(lambda path: repr(path[2]), text.strip())
    try:
        reader = _Reader(source, is_free_form)
        with warnings.catch_warnings(action="ignore"):  # Of escapes that Python does not know, which it keeps.
            node = ast.parse(source, mode="eval").body
        value = reader.value(node)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        is_bracketed = is_free_form and source[:1] + source[-1:] in ("[]", "{}")
        return TypedValue(text, ["it is kept as text. In a list or a dict, quote what is not one word"] * is_bracketed)
    if reader.text_of(node) != source:  # Python has skipped a comment or parentheses.
        if isinstance(value, str) and not isinstance(node, ast.Constant):
            return TypedValue(text, [])
        after = source.partition(reader.text_of(node))[2]
        if "#" in after and (is_free_form or isinstance(value, str) or after.startswith("#")):
            return TypedValue(text, [])
    if is_free_form and isinstance(node, ast.Tuple) and not source.startswith("("):
        reader.surprises.append(f"the comma makes it the list {reprlib.repr(value)}. For text, put it in quotes")
    return TypedValue(value, reader.surprises)


class _Reader:
    """Turns the syntax tree of a literal into its value. It raises `ValueError` for any other expression."""

    def __init__(self, source: str, is_free_form: bool) -> None:
        self._lines, self._is_free_form = source.encode().splitlines(keepends=True), is_free_form
        self.surprises: list[str] = []

    def text_of(self, node: ast.expr) -> str:
        # As `ast.get_source_segment`, which splits the source anew for each node.
        *before, last = self._lines[node.lineno - 1 : node.end_lineno]
        if not before:
            return last[node.col_offset : node.end_col_offset].decode()
        return b"".join([*before, last[: node.end_col_offset]])[node.col_offset :].decode()

    def value(self, node: ast.expr | None) -> object:
        match node:
            case ast.Name():  # Not its `id`, in which Python has replaced letters such as the micro sign.
                return _WORDS.get(self.text_of(node).lower(), self.text_of(node))
            case ast.Constant(value=None | bool()):
                return node.value
            case ast.Constant(value=str(string)):
                return self._string(string, self.text_of(node))
            case ast.Constant(value=int() | float()):
                if self._is_free_form and not _PLAIN_NUMBER.fullmatch(typed := self.text_of(node)):
                    self.surprises.append(f"{typed} is read as the number {node.value!r}. For text, put it in quotes")
                return node.value
            case ast.UnaryOp(op=ast.USub() | ast.UAdd(), operand=ast.Constant() | ast.Name()):
                if isinstance(number := self.value(node.operand), int | float) and not isinstance(number, bool):
                    return -number if isinstance(node.op, ast.USub) else number
            case ast.Tuple():
                return tuple(map(self.value, node.elts))
            case ast.List():
                return list(map(self.value, node.elts))
            case ast.Set() if not self._is_free_form:  # As a set, {64, 64} would be one layer.
                return list(map(self.value, node.elts))
            case ast.Dict():
                return self._dict(list(map(self.value, node.keys)), node.values)
            case ast.Call(func=ast.Name(id="dict"), args=[]) if all(each.arg for each in node.keywords):
                return self._dict([each.arg for each in node.keywords], [each.value for each in node.keywords])
        raise ValueError("not a literal")

    def _dict(self, keys: list[object], values: list[ast.expr]) -> dict[object, object]:
        found: dict[object, object] = {}
        for key, value in zip(keys, values, strict=True):
            if key in found:
                self.surprises.append(f"it has {key!r} twice, and the last one counts")
            found[key] = self.value(value)
        return found

    def _string(self, string: str, typed: str) -> str:
        if not _ONE_STRING.fullmatch(typed):
            raise ValueError("Python would join these strings")
        if "\\" in typed and len(string) > 1 and re.search(r"[\0-\x1f]", string):
            self.surprises.append(f"a backslash in {typed} begins an escape. For a backslash itself, type two")
        return string
