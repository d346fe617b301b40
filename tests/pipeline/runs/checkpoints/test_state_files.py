"""State dicts on their way through JSON and safetensors."""

import math
from collections import Counter, defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import torch

from pipeline import UsageError
from pipeline.runs.checkpoints.numbered import load_checkpoint, save_checkpoint


def test_any_state_dict_survives_a_checkpoint():
    shared = torch.arange(6.0).reshape(2, 3)
    state = {
        "a.b": shared,
        "a": {"b": shared.T},
        "array": np.array([[True]]),
        "scalar": torch.tensor(2),
        "odd keys": {0: (1, "x"), (1, 2): [None], "$tensor": -math.inf},
        "big": 2**100,
        "kinds": [np.float32(0.1), deque([1], 3), Counter("aab"), defaultdict(list, a=[1])],
        "empty": torch.zeros(0, 2),
    }
    loaded = load_checkpoint(save_checkpoint(Path("all"), 1, {"mine": state}))["mine"]
    assert repr(loaded.pop("kinds")) == repr(state.pop("kinds"))
    for name in ("odd keys", "big"):
        assert loaded.pop(name) == state.pop(name)
    torch.testing.assert_close(loaded, state)


def test_a_state_that_would_need_pickle_is_named_and_leaves_nothing_behind():
    with pytest.raises(UsageError, match=r"deep\.thing, which is a set"):
        save_checkpoint(Path("all"), 1, {"mine": {"deep": {"thing": set()}}})
    assert list(Path("all").iterdir()) == []
