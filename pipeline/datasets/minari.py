"""Minari datasets that are on this machine."""

import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.config.sizes import shortage, step_bytes
from pipeline.data import trees
from pipeline.data.spaces import Space
from pipeline.data.trees import Columns, Tree
from pipeline.datasets.columns import listed
from pipeline.kernel.errors import UsageError
from pipeline.system.memory import available_memory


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


def read_minari(dataset: Any, warn: Callable[[str], None]) -> tuple[Columns, Space | None, Space | None]:
    """Read all episodes into columns with D4RL's names, and return those with the spaces that the dataset states."""
    spaces = getattr(dataset, "observation_space", None), getattr(dataset, "action_space", None)
    if spaces[0] is not None and spaces[1] is not None:
        size = 2 * getattr(dataset, "total_steps", 0) * step_bytes(spaces[0], spaces[1])  # Apart, and then joined.
        if size > (free := available_memory()):
            raise UsageError(f"{shortage('its episodes', size, free)} Pass a part of it, from `filter_episodes`.")
    episodes, infos = [], set[str]()
    for episode in dataset.iterate_episodes():
        if len(episode.rewards):
            episodes.append(_episode(episode))
            infos.update(episode.infos or {})
    if not episodes:
        raise UsageError("it has no steps.")
    if unused := sorted(infos - {"action_mask"}):
        warn(f"these columns are not used: {listed(f'infos/{name}' for name in unused)}.")
    return dict(trees.joined(episodes)), *spaces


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
