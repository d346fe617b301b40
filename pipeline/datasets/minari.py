"""Minari datasets that are on this machine."""

import importlib.util
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.data import trees
from pipeline.data.trees import Columns, Tree
from pipeline.kernel.errors import UsageError


def open_minari(source: str) -> Any:
    """Open a dataset by its id or its folder."""
    if importlib.util.find_spec("minari") is None:
        raise UsageError("a Minari dataset needs an extra: pip install 'rlpipe[offline]'")
    import minari

    folder = Path(source).expanduser() / "data"
    try:
        return minari.MinariDataset(folder) if folder.is_dir() else minari.load_dataset(source)
    except FileNotFoundError:
        raise UsageError(
            f"Minari has no such dataset on this machine. See `minari list local`, or run `minari download {source}`."
        ) from None


def read_minari(dataset: Any) -> Columns:
    """Read all episodes into columns with D4RL's names."""
    episodes = [_episode(episode) for episode in dataset.iterate_episodes() if len(episode.rewards)]
    if not episodes:
        raise UsageError("it has no steps.")
    return dict(trees.joined(episodes))


def _episode(episode: Any) -> Columns:
    steps = np.arange(len(episode.rewards))
    columns = {"actions": _tree(episode.actions), "rewards": episode.rewards, "terminals": episode.terminations}
    columns["timeouts"] = np.asarray(episode.truncations) | ((steps == steps[-1]) & ~np.asarray(episode.terminations))
    with_last = {"observations": _tree(episode.observations)}
    if "action_mask" in (episode.infos or {}):
        with_last["action_masks"] = _tree(episode.infos["action_mask"])
    for name, tree in with_last.items():
        for path, leaf in trees.leaves(tree, name):
            if len(leaf) != len(steps) + 1:
                raise UsageError(f"episode {episode.id} has {len(leaf)} rows of {path!r} for {len(steps)} steps.")
        columns |= {name: trees.take(tree, steps), f"next_{name}": trees.take(tree, steps + 1)}
    return columns


def _tree(value: Any) -> Tree:
    if isinstance(value, dict | tuple):
        return {
            str(key): _tree(child) for key, child in (value.items() if isinstance(value, dict) else enumerate(value))
        }
    return np.asarray(value)
