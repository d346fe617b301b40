"""The `info` of a step: a sequence with one entry for each row, from which chosen keys become columns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.data.trees import Columns
from pipeline.kernel.errors import UsageError

BOXED_INFO_KEY = "sealed_info"  # Where a vector env's info has the `BoxedInfo` of each env.


@dataclass
class BoxedInfo:
    """Holds one env's info, so that a Gymnasium vector env passes it on without merging it with the others."""

    info: Any


class VectorInfos(Sequence[Any]):
    """A vector env's dict of arrays, seen as one dict for each row. These are made only when asked for."""

    def __init__(self, info: object, env_ids: np.ndarray, env_num: int) -> None:
        self._info = info if isinstance(info, Mapping) else {}
        self._env_ids, self._env_num = env_ids, env_num

    def __len__(self) -> int:
        return len(self._env_ids)

    def __getitem__(self, row: int | slice) -> Any:
        if isinstance(row, slice):
            return [self[each] for each in range(len(self))[row]]
        own = self._of_env(self._info, self._env_ids[row])
        own.pop("final_obs", None)
        # After a reset in the same step, the rest describes the next episode.
        own = own.get("final_info", own)
        info = own.pop(BOXED_INFO_KEY, BoxedInfo({})).info
        return {**info, **own} if isinstance(info, Mapping) else info

    def entry_for_next_obs(self, row: int, key: str) -> Any:
        """Return the entry that goes with the env's next observation, which may be a new episode's."""
        own = self._of_env(self._info, self._env_ids[row])
        return own.get(key, entry_of(own.get(BOXED_INFO_KEY, BoxedInfo(None)).info, key))

    def has_key(self, key: str) -> bool:
        if BOXED_INFO_KEY in self._info:
            return any(entry_of(getattr(each, "info", None), key) is not None for each in self._info[BOXED_INFO_KEY])
        return key in self._info

    def column(self, key: str) -> np.ndarray | None:
        if BOXED_INFO_KEY in self._info:
            return _column(self, key)
        merged = None
        for source, applies in [
            (self._info, True),
            (self._info.get("final_info"), self._info.get("_final_info", True)),
        ]:
            parent, name = _parent_and_name(source, key)
            if name in parent:
                values = _numbers(key, parent[name])
                if values.shape[:1] != (self._env_num,):  # One value for all envs.
                    values = np.broadcast_to(values, (self._env_num, *values.shape))
                present = np.broadcast_to(np.logical_and(applies, parent.get(f"_{name}", True)), self._env_num)
                merged = np.zeros_like(values) if merged is None else merged
                merged[present] = values[present]
        return None if merged is None else merged[self._env_ids]

    def _of_env(self, info: Mapping[Any, Any], env_id: int) -> dict[Any, Any]:
        own = {}
        for key, value in info.items():
            is_mask = isinstance(key, str) and key[:1] == "_" and key[1:] in info
            if is_mask or (f"_{key}" in info and not info[f"_{key}"][env_id]):
                continue
            if isinstance(value, Mapping):
                own[key] = self._of_env(value, env_id)
            else:
                is_batched = isinstance(value, np.ndarray) and value.shape[:1] == (self._env_num,)
                own[key] = value[env_id] if is_batched else value
        return own


def copy_of_info(info: Any) -> Any:
    """Copy the containers of an episode's last info, because the reset that follows may clear and reuse them."""
    if type(info) is dict:
        return {key: copy_of_info(value) for key, value in info.items()}
    return info.copy() if type(info) in (list, np.ndarray) else info


def entry_of(info: object, key: str) -> Any:
    return info.get(key) if isinstance(info, Mapping) else None


def some_has(infos: Sequence[Any], key: str) -> bool:
    """Return whether any row's info has the key. This is quick enough to call at every step."""
    if type(infos) is VectorInfos:
        return infos.has_key(key)
    for info in infos:  # noqa: SIM110
        if type(info) is dict and key in info:
            return True
    return False


def info_columns(infos: Sequence[Any], keys: Sequence[str]) -> Columns:
    """Return a float64 column `info_<key>` for each key that some row has, zero in the rows that don't."""
    columns = {key: infos.column(key) if isinstance(infos, VectorInfos) else _column(infos, key) for key in keys}
    return _named(columns)


def tensor_columns(info: Mapping[str, Any], keys: Sequence[str]) -> Columns:
    """Return the entries that a batched env's info has under these keys, unconverted, by their columns' names."""
    found = {key: _parent_and_name(info, key) for key in keys}
    return _named({key: parent.get(name) for key, (parent, name) in found.items()})


def _named(columns: Columns) -> Columns:
    return {f"info_{key.replace('.', '_')}": column for key, column in columns.items() if column is not None}


def _column(infos: Sequence[Any], key: str) -> np.ndarray | None:
    column = None
    for row, info in enumerate(infos):
        parent, name = _parent_and_name(info, key)
        if parent.get(name) is not None:
            value = _numbers(key, parent[name])
            if column is None:
                column = np.zeros((len(infos), *value.shape))
            if value.shape != column.shape[1:]:
                raise UsageError(
                    f"env.info_keys: info[{key!r}] differs in shape between envs, so it can't be a column."
                )
            column[row] = value
    return column


def _parent_and_name(info: object, key: str) -> tuple[Mapping[Any, Any], str]:
    """Follow the dots of a key into nested dicts, and return the innermost dict with the rest of the key."""
    if not isinstance(info, Mapping):
        return {}, key
    head, dot, rest = key.partition(".")
    return (info, key) if key in info or not dot else _parent_and_name(info.get(head), rest)


def _numbers(key: str, value: object) -> np.ndarray:
    try:
        array = np.asarray(value)
        if array.dtype.kind in "biufO":
            return array.astype(np.float64)
    except (TypeError, ValueError):
        pass
    raise UsageError(f"env.info_keys: info[{key!r}] is {value!r}. Only numbers and arrays of them can be recorded.")
