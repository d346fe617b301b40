"""Joins the observations of single envs into rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pipeline.data.trees import Tree
from pipeline.kernel.errors import UsageError

STACK_MODES = ("dense", "maybe_dense", "lazy")


class LazyStack(list[Any]):
    """One observation for each env, left apart, so they may differ in shape."""

    def dense(self) -> Tree:
        return stack_dense(self)


def stack_dense(members: Sequence[Tree]) -> Tree:
    first = members[0]
    try:
        if type(first) is dict:
            if any(member.keys() != first.keys() for member in members):
                raise ValueError("their keys differ")
            return {name: stack_dense([member[name] for member in members]) for name in first}
        stacked = np.array(members)
        if stacked.dtype.kind not in "biuf":
            raise ValueError(f"they are {stacked.dtype}")
    except (ValueError, AttributeError) as error:
        raise UsageError(f"These observations can't be stacked densely: {error}") from None
    return stacked


def stack(members: Sequence[Tree], mode: str) -> Tree:
    if mode == "lazy":
        return LazyStack(members)
    try:
        return stack_dense(members)
    except UsageError:
        if mode == "dense":
            raise
        return LazyStack(members)
