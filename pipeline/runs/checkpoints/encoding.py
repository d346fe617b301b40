"""Splits a nested state dict into JSON and tensors, and joins them again, without pickle."""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from pipeline.data.batch import Batch, to_dict
from pipeline.kernel.errors import UsageError

_FACTORIES: dict[str, Any] = {each.__name__: each for each in (int, float, list, dict)}
_BIT_GENERATORS: dict[str, Any] = {
    name: getattr(np.random, name) for name in ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")
}


def encode(state: Any, tensors: dict[str, Any], path: str = "") -> Any:
    """Return the JSON form of `state`, and add its tensors and arrays to `tensors`, uncopied, by their dotted paths."""
    if isinstance(state, torch.Tensor | np.ndarray):
        name = path or "."
        while name in tensors:  # {"a.b": x} and {"a": {"b": y}} have the same path.
            name += "'"
        if isinstance(state, np.ndarray) and state.dtype.kind not in "biuf":
            raise UsageError(f"Can't save {path or 'the state'}, which is an array of {state.dtype}, not of numbers.")
        if isinstance(state, torch.Tensor) and state.layout != torch.strided:
            raise UsageError(f"Can't save {path or 'the state'}, which is a sparse tensor. Make it dense.")
        tensors[name] = state
        return {"$array" if isinstance(state, np.ndarray) else "$tensor": name}
    if isinstance(state, np.number | np.bool_):  # As a Python number, it would round otherwise in later sums.
        return {"$scalar": [state.dtype.name, encode(state.item(), tensors, path)]}
    if isinstance(state, Batch):
        return {"$batch": encode(to_dict(state), tensors, path)}
    if isinstance(state, np.random.Generator):
        return {"$generator": encode(state.bit_generator.state, tensors, path)}
    if isinstance(state, deque):
        return {"$deque": [encode(list(state), tensors, path), state.maxlen]}
    if isinstance(state, Counter):
        return {"$counter": encode(dict(state), tensors, path)}
    if isinstance(state, defaultdict) and state.default_factory and state.default_factory in _FACTORIES.values():
        return {"$defaultdict": [state.default_factory.__name__, encode(dict(state), tensors, path)]}
    if isinstance(state, float) and not math.isfinite(state):
        return {"$float": str(state)}
    if state is None or isinstance(state, bool | int | float | str):
        return state
    prefix = f"{path}." if path else ""
    if isinstance(state, Mapping):
        encoded = {key: encode(child, tensors, f"{prefix}{key}") for key, child in state.items()}
        if all(isinstance(key, str) and not key.startswith("$") for key in state):
            return encoded
        return {"$items": [[encode(key, tensors, path), child] for key, child in encoded.items()]}
    if isinstance(state, list | tuple):
        items = [encode(child, tensors, f"{prefix}{index}") for index, child in enumerate(state)]
        return items if isinstance(state, list) else {"$tuple": items}
    raise UsageError(
        f"Can't save {path or 'the state'}, which is a {type(state).__name__}. A state_dict may hold "
        "tensors, arrays, batches, numbers, strings, NumPy generators, and lists, tuples, deques and dicts of them."
    )


def decode(encoded: Any, tensors: Mapping[str, torch.Tensor]) -> Any:
    """Rebuild a state from its JSON form and its tensors."""
    match encoded:
        case {"$tensor": name}:
            return tensors[name]
        case {"$array": name}:
            return tensors[name].numpy()
        case {"$float": text}:
            return float(text)
        case {"$scalar": [dtype, value]}:
            return np.dtype(dtype).type(decode(value, tensors))
        case {"$batch": columns}:
            return Batch(decode(columns, tensors))
        case {"$generator": saved}:
            bits = _BIT_GENERATORS[saved["bit_generator"]]()
            bits.state = decode(saved, tensors)
            return np.random.Generator(bits)
        case {"$deque": [items, most]}:
            return deque(decode(items, tensors), most)
        case {"$counter": counts}:
            return Counter(decode(counts, tensors))
        case {"$defaultdict": [factory, items]}:
            return defaultdict(_FACTORIES[factory], decode(items, tensors))
        case {"$tuple": items}:
            return tuple(decode(items, tensors))
        case {"$items": pairs}:
            return dict(decode(pairs, tensors))
        case dict():
            return {key: decode(child, tensors) for key, child in encoded.items()}
        case list():
            return [decode(child, tensors) for child in encoded]
    return encoded
