"""Keeps a config's tuples through JSON, which has only lists. An env or a wrapper may insist on a tuple."""

import operator
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import reduce
from typing import Any

_KEY = "$tuples"


def with_tuples_listed(content: Mapping[str, Any]) -> dict[str, Any]:
    """Return the content with one more entry if it holds tuples, which lists the path to each."""
    paths = list(_paths(content, []))
    return {**content, _KEY: paths} if paths else dict(content)


def with_tuples_restored(content: dict[str, Any]) -> dict[str, Any]:
    """Undo `with_tuples_listed`, in place, for content that has been through JSON."""
    for path in content.pop(_KEY, ()):
        with suppress(LookupError, TypeError):  # The file may have been edited.
            holder = reduce(operator.getitem, path[:-1], content)
            if isinstance(holder[path[-1]], list):
                holder[path[-1]] = tuple(holder[path[-1]])
    return content


def _paths(value: object, path: list[str | int]) -> Iterator[list[str | int]]:
    """Yield inner tuples first, since they can be put into a list but not into a tuple."""
    if isinstance(value, Mapping):
        for key, child in value.items():
            yield from _paths(child, [*path, str(key)])
    elif isinstance(value, list | tuple):
        for index, child in enumerate(value):
            yield from _paths(child, [*path, index])
    if isinstance(value, tuple):
        yield path
