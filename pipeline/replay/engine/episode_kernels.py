"""Compiled walks along the links between rows. `Episodes` describes the arrays."""

import numpy as np

from pipeline.system.jit import helper, kernel

_LINKS = "i4[:, ::1], b1[::1], i8"  # gaps, ends, and the slot of the oldest row


@helper
def _next(gaps: np.ndarray, ends: np.ndarray, slot: int, cross: bool) -> int:
    if gaps[slot, 0] == 0 or (ends[slot] and not cross):
        return -1
    slot += int(gaps[slot, 0])
    return slot - len(ends) if slot >= len(ends) else slot


@helper
def _previous(gaps: np.ndarray, ends: np.ndarray, oldest: int, slot: int, cross: bool) -> int:
    age = slot - oldest if slot >= oldest else slot - oldest + len(ends)
    if gaps[slot, 1] == 0 or gaps[slot, 1] > age:
        return -1
    slot -= gaps[slot, 1]
    slot = slot + len(ends) if slot < 0 else slot
    return -1 if ends[slot] and not cross else slot


@kernel(f"void({_LINKS}, i8[:], i8, b1, i8[:, ::1], i8[:, ::1])")
def walk(
    gaps: np.ndarray,
    ends: np.ndarray,
    oldest: int,
    anchors: np.ndarray,
    back: int,
    cross: bool,
    slots: np.ndarray,
    reach: np.ndarray,
) -> None:
    for i in range(len(anchors)):
        slots[i, back] = anchors[i]
        reach[0, i] = reach[1, i] = 0
        for place in range(back - 1, -1, -1):
            slot = _previous(gaps, ends, oldest, slots[i, place + 1], cross)
            slots[i, place] = slots[i, place + 1] if slot < 0 else slot
            reach[0, i] += slot >= 0
        for place in range(back + 1, slots.shape[1]):
            slot = _next(gaps, ends, slots[i, place - 1], cross)
            slots[i, place] = slots[i, place - 1] if slot < 0 else slot
            reach[1, i] += slot >= 0


@kernel(f"void({_LINKS}, i8[:], i8, i8[::1], b1[::1])")
def measure(
    gaps: np.ndarray, ends: np.ndarray, oldest: int, slots: np.ndarray, most: int, rows: np.ndarray, first: np.ndarray
) -> None:
    for i in range(len(slots)):
        first[i] = _previous(gaps, ends, oldest, slots[i], False) < 0
        rows[i], slot = 1, _next(gaps, ends, slots[i], False)
        while slot >= 0 and rows[i] < most:
            rows[i] += 1
            slot = _next(gaps, ends, slot, False)


@kernel(f"void({_LINKS}, i8[::1], i8[:])")
def advance(gaps: np.ndarray, ends: np.ndarray, oldest: int, slots: np.ndarray, steps: np.ndarray) -> None:
    for i in range(len(slots)):
        for _ in range(steps[i]):
            slots[i] = _next(gaps, ends, slots[i], False)


@kernel(f"void({_LINKS}, i8[:], i8, i4[::1])")
def count_off(
    gaps: np.ndarray, ends: np.ndarray, oldest: int, slots: np.ndarray, period: int, places: np.ndarray
) -> None:
    for slot in slots:
        before = _previous(gaps, ends, oldest, slot, False)
        places[slot] = 0 if before < 0 else (places[before] + 1) % period
