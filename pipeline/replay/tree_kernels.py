"""Compiled loops over a sum tree and a heap.

A tree is one array with its levels end to end, root first, and `starts` says where each begins. A
node has 16 children, which lie in two cache lines: a million leaves take five steps, not twenty.
"""

import numpy as np

from pipeline.jit import helper, kernel

FAN_OUT = 16


@helper
def _set_leaf(sums: np.ndarray, lows: np.ndarray, starts: np.ndarray, floor: float, node: int, weight: float) -> None:
    leaf_level = len(starts) - 1
    if sums[starts[leaf_level] + node] == weight:
        return
    sums[starts[leaf_level] + node] = weight
    for level in range(leaf_level, 0, -1):
        node //= FAN_OUT
        first = starts[level] + node * FAN_OUT
        total = 0.0
        for child in range(first, first + FAN_OUT):  # Summed anew, because adding differences would drift.
            total += sums[child]
        sums[starts[level - 1] + node] = total
        if len(lows):
            below = sums if level == leaf_level else lows
            low = np.inf
            for child in range(first, first + FAN_OUT):
                low = min(low, below[child] if below[child] > floor else np.inf)
            lows[starts[level - 1] + node] = low


@helper
def _find_leaf(sums: np.ndarray, starts: np.ndarray, fraction: float) -> int:
    mass, node = fraction * sums[0], 0
    for level in range(1, len(starts)):
        first, chosen = starts[level] + node * FAN_OUT, 0
        for child in range(FAN_OUT):
            weight = sums[first + child]
            if weight > 0:  # If rounding carries the mass past all children, the last that has any is taken.
                chosen = child
                if mass < weight:
                    break
                mass -= weight
        node = node * FAN_OUT + chosen
    return node


@kernel("void(f8[::1], f8[::1], i8[::1], f8, i8[:], f8[:])")
def set_leaves(
    sums: np.ndarray, lows: np.ndarray, starts: np.ndarray, floor: float, leaves: np.ndarray, weights: np.ndarray
) -> None:
    for i in range(len(leaves)):
        _set_leaf(sums, lows, starts, floor, leaves[i], weights[i])


@kernel("void(f8[::1], i8[::1], f8[:], i8[::1])")
def find_leaves(sums: np.ndarray, starts: np.ndarray, fractions: np.ndarray, leaves: np.ndarray) -> None:
    for i in range(len(fractions)):
        leaves[i] = _find_leaf(sums, starts, fractions[i])


@kernel("void(f8[::1], i8[::1], f8[:], i8[::1])")
def pop_leaves(sums: np.ndarray, starts: np.ndarray, fractions: np.ndarray, leaves: np.ndarray) -> None:
    for i in range(len(fractions)):
        leaves[i] = _find_leaf(sums, starts, fractions[i])
        _set_leaf(sums, sums[:0], starts, 0.0, leaves[i], 0.0)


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
