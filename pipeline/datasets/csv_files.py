"""CSV and TSV files with one row for each step, as programs write them and spreadsheets save them."""

import csv
import io
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from bs4.dammit import UnicodeDammit

from pipeline.config.sizes import shortage
from pipeline.datasets.columns import StoredColumn, role_of
from pipeline.datasets.text_cells import LIST_STARTS, empty_cell, numbers_in
from pipeline.kernel.errors import UsageError
from pipeline.system.imports import import_extra
from pipeline.system.memory import available_memory

if TYPE_CHECKING:
    import pandas as pd

_DELIMITERS = ",;\t| "
_MOST_TITLE_ROWS = 50
_NUMBER_WITH_COMMA = r"\s*[-+\u2212]?\d[\d.'\s]*,\d+(?:[eE][-+]?\d+)?\s*"
_COMMA_OR_THOUSANDS = r"\s*\D?[1-9]\d{0,2},\d{3}\s*"
_CELL_WITH_POINT = re.compile(rb'(?:^|;)"?(-?\d+\.\d+)"?(?=[;\r\n]|\Z)', re.MULTILINE)
_POINT_OR_THOUSANDS = re.compile(rb"-?[1-9]\d{0,2}\.\d{3}")


class _Header(NamedTuple):
    names: list[str]
    delimiter: str
    row: int  # Counted from 1, as in a spreadsheet.
    end: int  # Where the text goes on after it.


@contextmanager
def open_csv(path: Path) -> Iterator[dict[str, StoredColumn]]:
    import_extra("pandas", "offline", "reading CSV")
    if (size := 3 * path.stat().st_size) > (free := available_memory()):  # As bytes, as text, and as numbers.
        raise UsageError(f"{shortage('reading it', size, free)} Use a part of it, or save it as Parquet.")
    text = UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "cp1252", "latin-1"]).unicode_markup or ""
    header = _header_of(text)
    body = text[header.end :].encode()
    del text
    table, decimal = _table(body, header, "."), "."
    if b'"' in body:
        _check_quotes(table, header)
    used = [table[number] for number, name in enumerate(header.names) if role_of(name)]
    if any(_has_decimal_commas(each, header.delimiter) for each in used):
        table, decimal = _table(body, header, ","), ","
    elif header.delimiter == ";" and any(each.dtype.kind == "f" for each in used):
        _check_points(body)
    columns = {}
    for number, name in enumerate(header.names):
        if name in columns and role_of(name):
            raise UsageError(f"it has two columns named {name!r}. Remove or rename one.")
        if name or table[number].notna().any():
            read = partial(_column, name, table[number], decimal)
            columns[name or f"unnamed column {number + 1}"] = StoredColumn(0, read)
    yield columns


def _check_quotes(table: "pd.DataFrame", header: _Header) -> None:
    """Refuse a quoted cell that holds whole rows, as the text between two stray quotes does."""
    for number, name in enumerate(header.names):
        if table[number].dtype.kind in "biuf":
            continue
        for row, cell in table[number].dropna().astype(str).items():
            if len(lines := cell.replace("\r\n", "\n").replace("\r", "\n").split("\n")) == 1 or cell.startswith(
                LIST_STARTS
            ):
                continue
            # The first line and the last are the two ends of a row.
            rows = [*lines[1:-1], lines[-1] + lines[0]]
            if any(each.count(header.delimiter) == len(header.names) - 1 and re.search(r"\d", each) for each in rows):
                raise UsageError(
                    f"row {row:,} of the column {name!r} opens a quote that takes in the rows below it: {cell[:60]!r}. "
                    "Remove the stray quotes, or that column."
                )


def _has_decimal_commas(cells: "pd.Series", delimiter: str) -> bool:
    """Look for a number such as 0,5. One such as 1,234 counts only between semicolons, which go with those commas."""
    if cells.dtype.kind in "biuf":
        return False
    texts = cells.dropna().astype(str)
    numbers = texts[texts.map(re.compile(_NUMBER_WITH_COMMA).fullmatch).notna()]
    return len(numbers) > 0 and (delimiter == ";" or not numbers.str.fullmatch(_COMMA_OR_THOUSANDS).all())


def _check_points(body: bytes) -> None:
    """Refuse a file with semicolons in which every point might stand between thousands."""
    numbers = (cell[1] for cell in _CELL_WITH_POINT.finditer(body))
    if (first := next(numbers, None)) and all(map(_POINT_OR_THOUSANDS.fullmatch, chain([first], numbers))):
        raise UsageError(
            f"in a file with semicolons, the point in {first.decode()} may be a decimal mark or stand between "
            "thousands. Save it with no mark between thousands, or with commas between its cells."
        )


def _header_of(text: str) -> _Header:
    """Find the row and the delimiter that give the most usual names. Titles and notes may come before that row."""
    start, candidates = text[: 1 << 22], []
    for delimiter in _DELIMITERS:
        stream = io.StringIO(start, newline="")
        with suppress(csv.Error):
            rows = csv.reader(iter(stream.readline, ""), delimiter=delimiter, skipinitialspace=True)
            for row, cells in enumerate(islice(rows, _MOST_TITLE_ROWS), 1):
                names = [cell.strip().removeprefix("#").strip() for cell in cells]  # `numpy.savetxt` adds the #.
                roles = Counter(filter(None, map(role_of, names)))
                candidates.append((len(roles), _Header(names, delimiter, row, stream.tell())))
    roles_found, header = max(candidates, key=lambda each: each[0], default=(0, None))
    if header is None or roles_found < 2:
        raise UsageError(
            f"it has no header row that names its columns, and begins with {start[:60]!r}. "
            "Give it one such as: obs_0,obs_1,action,reward,terminated,truncated"
        )
    return header


def _table(body: bytes, header: _Header, decimal: str) -> "pd.DataFrame":
    """Parse the rows below the header, indexed by their row numbers. Empty rows are left out."""
    import pandas as pd

    width = len(header.names)
    read = partial(
        pd.read_csv,
        sep=header.delimiter,
        decimal=decimal,
        header=None,
        names=range(width),
        index_col=False,
        skipinitialspace=True,
        skip_blank_lines=False,
        keep_default_na=False,
        na_values=[""],
        low_memory=False,
    )
    try:
        with warnings.catch_warnings(action="error", category=pd.errors.ParserWarning):
            table = read(io.BytesIO(body))
            if (is_empty := table.isna().all(axis=1)).any():  # They have made floats of all whole numbers.
                table = read(io.BytesIO(body), skiprows=set(table.index[is_empty])).set_axis(table.index[~is_empty])
    except (pd.errors.ParserError, pd.errors.ParserWarning) as error:
        if "EOF inside" in str(error):
            raise UsageError("it ends inside a quoted cell, so it is cut short or has a stray quote.") from error
        line = re.search(r"in line (\d+)", str(error))
        raise UsageError(
            f"row {header.row + (int(line[1]) if line else 1):,} has more cells than the header's {width}. "
            f"Name every column, and quote cells that contain {header.delimiter!r}."
        ) from error
    if table.empty:
        raise UsageError("it has no rows below its header.")
    return table.set_axis(table.index + header.row + 1)


def _column(name: str, cells: "pd.Series", decimal: str) -> np.ndarray:
    rows = cells.index.to_numpy()
    if (is_empty := cells.isna().to_numpy()).any():
        raise empty_cell(name, row := rows[is_empty.argmax()], is_last=row == rows[-1])
    values = np.array(cells)
    if values.dtype.kind not in "biuf":
        values = numbers_in(name, values, rows, decimal)
    if values.dtype.kind == "f" and not (is_finite := np.isfinite(values)).all():
        raise UsageError(f"the column {name!r} is not finite in row {rows[np.argwhere(~is_finite)[0, 0]]:,}.")
    return values
