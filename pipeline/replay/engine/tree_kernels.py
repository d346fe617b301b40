"""Compiled loops over a sum tree and a heap.

A tree is one array with its levels end to end, root first, and `starts` says where each begins. A
node has four children, which lie side by side: that was quicker than 2, 8 or 16 at a million leaves.
"""

import numpy as np

from pipeline.system.jit import helper, kernel

_BITS = 2
FAN_OUT = 1 << _BITS


@helper
def _refresh_node(sums: np.ndarray, lows: np.ndarray, starts: np.ndarray, floor: float, level: int, node: int) -> None:
    first = np.uint64(starts[level + 1] + node * FAN_OUT)  # Unsigned, which spares each read a check of its sign.
    total = 0.0
    for child in range(FAN_OUT):  # Summed anew, because adding differences would drift.
        total += sums[first + np.uint64(child)]
    sums[starts[level] + node] = total
    if len(lows):
        below = sums if level == len(starts) - 2 else lows
        low = np.inf
        for child in range(FAN_OUT):
            weight = below[first + np.uint64(child)]
            weight = weight if weight > floor else np.inf
            low = weight if weight < low else low
        lows[starts[level] + node] = low


@helper
def _descend(sums: np.ndarray, first: int, mass: float) -> tuple[int, float]:
    """The child that this much mass falls into, and how much of it is left there."""
    passed, before, running = 0, 0.0, 0.0
    for child in range(FAN_OUT - 1):  # Arithmetic in place of a branch, which would be mispredicted at every level.
        weight = sums[np.uint64(first + child)]
        running += weight
        is_passed = np.int64(running <= mass)
        passed += int(is_passed)
        before += weight * is_passed
    for _ in range(FAN_OUT):  # Rounding may have carried the mass to a child without any weight.
        if sums[np.uint64(first + passed)] > 0:
            break
        passed = (passed - 1) % FAN_OUT
    return passed, max(mass - before, 0.0)


@kernel("void(f8[::1], f8[::1], i8[::1], f8, i8[:], f8[:])")
def set_leaves(
    sums: np.ndarray, lows: np.ndarray, starts: np.ndarray, floor: float, leaves: np.ndarray, weights: np.ndarray
) -> None:
    for i in range(len(leaves)):
        sums[starts[-1] + leaves[i]] = weights[i]
    shift = 0
    for level in range(len(starts) - 2, -1, -1):  # A level at a time, so that the cache misses overlap.
        shift += _BITS
        nodes = ((starts[level + 2] if level + 2 < len(starts) else len(sums)) - starts[level + 1]) // FAN_OUT
        if nodes <= len(leaves):
            for node in range(nodes):
                _refresh_node(sums, lows, starts, floor, level, node)
        else:
            for i in range(len(leaves)):
                if i == 0 or leaves[i] >> shift != leaves[i - 1] >> shift:
                    _refresh_node(sums, lows, starts, floor, level, leaves[i] >> shift)


@kernel("void(f8[::1], i8[::1], f8[::1], i8[::1])")
def find_leaves(sums: np.ndarray, starts: np.ndarray, masses: np.ndarray, leaves: np.ndarray) -> None:
    """`leaves` must be zeros, and `masses` is used up."""
    for level in range(1, len(starts)):
        for i in range(len(masses)):
            child, masses[i] = _descend(sums, starts[level] + leaves[i] * FAN_OUT, masses[i])
            leaves[i] = leaves[i] * FAN_OUT + child


@kernel("void(f8[::1], i8[::1], f8[:], i8[::1])")
def pop_leaves(sums: np.ndarray, starts: np.ndarray, fractions: np.ndarray, leaves: np.ndarray) -> None:
    for i in range(len(fractions)):
        mass, node = fractions[i] * sums[0], 0
        for level in range(1, len(starts)):
            child, mass = _descend(sums, starts[level] + node * FAN_OUT, mass)
            node = node * FAN_OUT + child
        leaves[i], sums[starts[-1] + node] = node, 0.0
        for level in range(len(starts) - 2, -1, -1):
            node //= FAN_OUT
            _refresh_node(sums, sums[:0], starts, 0.0, level, node)


@kernel("f8(f8[::1], i8[:], f8[:])")
def assign_largest(stored: np.ndarray, slots: np.ndarray, values: np.ndarray) -> float:
    """`stored[slots] = values`, with the largest for a slot that is named more than once. Returns the largest."""
    largest = 0.0
    for slot in slots:
        stored[slot] = 0.0
    for i in range(len(slots)):
        stored[slots[i]] = max(stored[slots[i]], values[i])
        largest = max(largest, values[i])
    return largest


@kernel("void(i8[::1], f8[::1], i8, f8[:], i8[::1])")
def keep_highest(heap: np.ndarray, scores: np.ndarray, held: int, new_scores: np.ndarray, slots: np.ndarray) -> None:
    """Give each new score a free slot, or that of a lower score, or -1. `heap` has the slots, lowest score first."""
    for i in range(len(new_scores)):
        score = new_scores[i]
        if held < len(heap):
            slot = place = held
            held += 1
            while place > 0 and scores[heap[(place - 1) // 2]] > score:
                heap[place] = heap[(place - 1) // 2]
                place = (place - 1) // 2
        elif score > scores[heap[0]]:
            slot, place = heap[0], 0
            while 2 * place + 1 < held:
                child = 2 * place + 1
                if child + 1 < held and scores[heap[child + 1]] < scores[heap[child]]:
                    child += 1
                if scores[heap[child]] >= score:
                    break
                heap[place] = heap[child]
                place = child
        else:
            slots[i] = -1
            continue
        heap[place] = slots[i] = slot
        scores[slot] = score
