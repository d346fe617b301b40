"""Reads the cells of a table that are text: numbers, flags, and lists of those."""

import ast
import re
from collections.abc import Sequence

import numpy as np

from pipeline.datasets.columns import role_of
from pipeline.kernel.errors import UsageError

# Spreadsheets write flags in their own language.
_FLAGS = dict.fromkeys(("true", "yes", "wahr", "vrai", "verdadero", "vero", "verdadeiro", "waar"), True)
_FLAGS |= dict.fromkeys(("false", "no", "falsch", "faux", "falso", "onwaar"), False)
_LABELS = ("episode", "env")
_WHOLE = re.compile(r"[-+]?\d{1,18}")
_AROUND_VALUES = re.compile(r",?\s*(dtype|device)=[^,)]+|\b(np\.|numpy\.|torch\.)?(array|tensor|u?int\d+|float\d+)\b")
# By the decimal mark: numbers with marks between thousands that can't be taken for a decimal mark.
_GROUPED = {
    decimal: re.compile(rf"[-+]?[1-9]\d{{0,2}}(([{other}]\d{{3}})+[{decimal}]\d+|(['\s]\d{{3}})+([{decimal}]\d+)?)")
    for decimal, other in (".,", ",.")
}
_VALUE = re.compile(r"[^\s,;\[\]()]+")
LIST_STARTS = ("[", "(", "array(", "tensor(", "np.")


def numbers_in(name: str, cells: np.ndarray, rows: Sequence[int] | np.ndarray, decimal: str = ".") -> np.ndarray:
    """Convert a column of text, whose cells are in these `rows` of the file. One that is all words stays text."""
    texts = [str(cell).strip() for cell in cells]
    if "" in texts:
        raise empty_cell(name, rows[texts.index("")], is_last=texts.index("") == len(texts) - 1)
    if role_of(name) in _LABELS:
        if len(texts) > 2 and texts[-1].isalpha() and all(map(str.isdigit, texts[:-1])):
            raise UsageError(f"row {rows[-1]:,} of the column {name!r} holds {texts[-1]!r}. Remove a row of totals.")
        return np.array(texts, object)
    values, failure = [], None
    for row, text in zip(rows, texts, strict=True):
        try:
            values.append(np.array(_cell(text, decimal)))
        except (ValueError, SyntaxError, RecursionError, MemoryError):
            failure = failure or UsageError(
                f"row {row:,} of the column {name!r} holds {text[:60]!r}. {_fix(text, decimal)}"
            )
            if values or re.match(r"[^A-Za-z]*\d", text):
                raise failure from None
            continue
        if failure:
            raise failure
        if values[-1].shape != values[0].shape:
            raise UsageError(
                f"the column {name!r} is ragged: row {row:,} has the shape {values[-1].shape}, and those before it "
                f"have {values[0].shape}."
            )
    return np.array(texts, object) if failure else np.array(values)


def empty_cell(name: str, row: int, *, is_last: bool) -> UsageError:
    fix = "If the file was cut short there, remove that row." if is_last else "Fill it in."
    return UsageError(f"row {row:,} of the column {name!r} is empty. {fix}")


def _has_unclear_commas(text: str, decimal: str) -> bool:
    """Tell whether the commas within brackets may be decimal marks as well as stand between numbers."""
    if not text.startswith(LIST_STARTS) or "." in text or not re.search(r"\d,\d", text) or re.search(r",\d+,\d", text):
        return False
    return decimal == "," or bool(re.search(r"\d,?[\s;]+[-+]?\d", text))


def _cell(text: str, decimal: str) -> object:
    if _has_unclear_commas(text, decimal):
        raise ValueError("a comma may be a decimal mark")
    if re.fullmatch(r"\(\d+(\.\d+)?\)", text):  # A spreadsheet's negative number. A tuple has a comma.
        return -_number(text[1:-1], decimal)
    if _GROUPED[decimal].fullmatch(text):
        return _number(re.sub(rf"[^-+\d{decimal}]", "", text), decimal)
    return _list(text) if text.startswith(LIST_STARTS) else _number(text, decimal)


def _number(text: str, decimal: str = ".") -> float:
    if (flag := _FLAGS.get(text.lower())) is not None:
        return flag
    text = text.replace("\N{MINUS SIGN}", "-")
    if decimal != "." and "." in text:
        raise ValueError("a point may group thousands")
    return int(text) if _WHOLE.fullmatch(text) else float(text.replace(decimal, "."))


def _list(text: str) -> object:
    """Read a list as Python, JSON, NumPy or torch prints it."""
    text = _AROUND_VALUES.sub("", text)
    values = [_number(each) for each in _VALUE.findall(text)]
    opened, closed = text.count("[") + text.count("("), text.count("]") + text.count(")")
    if opened != closed:
        raise ValueError("it is cut short")
    if opened == 1:
        return values
    outline = re.sub(r"(?<=[0\])])[\s;]+(?=[0\[(])", ",", _VALUE.sub("0", text))
    return np.reshape(values, np.shape(ast.literal_eval(outline)))


def _fix(text: str, decimal: str) -> str:
    if _has_unclear_commas(text, decimal):
        return (
            "A comma there may be a decimal mark or stand between numbers. "
            "Write a list as [0.5, 1.5], and a negative number with a minus."
        )
    if "..." in text:
        return "The array was shortened when it was printed. Write it again from `array.tolist()`."
    if re.fullmatch(r"[-+]?\d[\d.,'\s]*", text):
        return "Write all numbers with one kind of decimal mark, and with no mark between thousands."
    return "Give it a number, true or false, or a list of those."
