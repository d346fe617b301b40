"""Checks a dataset's columns, finds its episodes, and gives the columns the names and forms of collected ones."""

from collections.abc import Callable

import numpy as np

from pipeline.data import trees
from pipeline.data.trees import Columns, Tree
from pipeline.datasets.columns import NAMES, check_numbers, is_text, listed
from pipeline.datasets.npz import FILE_NAMES
from pipeline.kernel.errors import UsageError

Warn = Callable[[str], None]
_FLAGS = ("terminals", "timeouts", "dones", "episode_starts", "episode_ends")
_LABELS = ("episode", "env", "env_data_id")


def as_collected(given: Columns, warn: Warn) -> Columns:
    """Turn the columns that `read_columns` gives into whole episodes, one after another."""
    given = _without_namesakes(given, warn)
    _check_present(given)
    given = {name: _cleaned(name, column, warn) for name, column in given.items()}
    _check_rows(given)
    for name in given.keys() & {"rewards", "step", *_FLAGS, *_LABELS}:
        given[name] = _one_a_row(name, given[name])
    given |= {name: _as_flags(name, given[name]) for name in _FLAGS if name in given}
    given = _by_episode(given, warn)
    columns = {name: given[key] for name, key in FILE_NAMES.items() if key in given}
    terminated, truncated = _ends(given, warn)
    following = np.minimum(np.arange(len(terminated)) + 1, len(terminated) - 1)
    jumps = _jumps(columns, following, terminated | truncated, warn) if "next_obs" in columns else None
    _check_not_inverted(terminated, jumps, warn)
    if jumps is not None:  # A jump shows an end that no flag does.
        truncated |= jumps
    elif "episode_ends" in given:
        terminated = _before_final_observations(terminated, given["episode_ends"], given["rewards"], warn)
    truncated[-1] = True
    truncated &= ~terminated
    columns |= {"reward": given["rewards"].astype(np.float32), "terminated": terminated}
    columns["env_data_id"] = np.cumsum(terminated | truncated) - (terminated | truncated)
    kept = np.ones_like(terminated)
    if "next_obs" not in columns:  # Where a cut episode's last step led is not known, so that step is left out.
        columns["next_obs"], kept = trees.take(columns["obs"], following), ~truncated
        truncated = truncated[following] & ~terminated
    if "action_mask" in columns and "next_action_mask" not in columns:
        columns["next_action_mask"] = trees.take(columns["action_mask"], following)
    columns |= {"truncated": truncated, "done": terminated | truncated}
    if not kept.any():
        raise UsageError("it has no step whose next observation is known. Add the column 'next_observations'.")
    return columns if kept.all() else dict(trees.take(columns, np.flatnonzero(kept)))


def _without_namesakes(given: Columns, warn: Warn) -> Columns:
    """Leave out what only has the name of a column that marks episodes, such as a count of `episodes`."""

    def is_namesake(name: str, column: Tree) -> bool:
        if type(column) is dict or ("rewards" in given and column.size != np.size(given["rewards"])):
            return True
        return name == "step" and is_text(column)

    unused = [name for name in (*_LABELS, "step", "episode_starts") if name in given and is_namesake(name, given[name])]
    if unused:
        warn(f"what it has for {listed(unused)} is not one number for each row, so it is not used.")
    return {name: column for name, column in given.items() if name not in unused}


def _check_present(given: Columns) -> None:
    missing = [name for name in ("observations", "actions", "rewards") if name not in given]
    missing += [] if given.keys() & {"episode", "step", *_FLAGS} - {"timeouts"} else ["terminals"]
    if missing:
        others = [name for name in NAMES[missing[0]][1:] if not name.startswith("next_")][:3]
        raise UsageError(
            f"the column {missing[0]!r} is missing. It may also be named {listed(others)}. "
            "A dataset needs observations, actions, rewards, terminals."
        )


def _cleaned(name: str, column: Tree, warn: Warn) -> Tree:
    """Number the labels, narrow the floats, and leave out the parts of observations that are text."""
    if name in _LABELS and type(column) is not dict and is_text(column):
        return np.unique(column, return_inverse=True)[1]
    if name.endswith("observations") and type(column) is dict:
        if name == "observations" and (texts := [path for path, leaf in trees.leaves(column, name) if is_text(leaf)]):
            warn(f"these parts are text, and are left out: {listed(texts)}.")
        column = _without_text(column) or column
    if name in (*_LABELS, "step"):
        return column
    with np.errstate(over="ignore"):  # What is too large is refused as not finite.
        return trees.map_leaves(lambda leaf: leaf.astype(np.float32) if leaf.dtype == np.float64 else leaf, column)


def _without_text(parts: Columns) -> Columns:
    kept = {name: _without_text(part) if type(part) is dict else part for name, part in parts.items()}
    return {name: part for name, part in kept.items() if (part if isinstance(part, dict) else not is_text(part))}


def _check_rows(columns: Columns) -> None:
    lengths = {path: len(leaf) if leaf.ndim else 0 for path, leaf in trees.leaves(columns)}
    usual = max(lengths.values(), key=list(lengths.values()).count)
    if not usual:
        raise UsageError("it has no rows.")
    for path, leaf in trees.leaves(columns):
        check_numbers(path, leaf)
        if lengths[path] != usual:
            raise UsageError(f"the column {path!r} has {lengths[path]:,} rows, and the others have {usual:,}.")
        if leaf.dtype.kind == "f" and not np.isfinite(leaf).all():
            raise UsageError(f"the column {path!r} is not finite in row {np.argwhere(~np.isfinite(leaf))[0, 0]:,}.")


def _one_a_row(name: str, column: Tree) -> np.ndarray:
    if type(column) is dict or column.size != len(column):
        raise UsageError(f"the column {name!r} must have one number for each row.")
    return np.asarray(column.reshape(-1))


def _as_flags(name: str, column: np.ndarray) -> np.ndarray:
    if (stray := (column != 0) & (column != 1)).any():
        row = stray.argmax()
        fix = f"If these are discounts, save `{name} == 0` in their place." if 0 < column[row] < 1 else "Save flags."
        raise UsageError(f"the column {name!r} must hold 0 or 1, but row {row:,} holds {column[row]:g}. {fix}")
    return column.astype(bool)


def _by_episode(given: Columns, warn: Warn) -> Columns:
    """Bring together the rows of each episode, which a log of several envs or a sorted table has apart."""
    rows = len(given["rewards"])
    if "episode" in given and "step" not in given:
        given = given | {"episode": _blocks_apart(given["episode"], given.get("env", np.zeros(rows)), warn)}
    labels = [given[name] for name in ("env", "episode") if name in given]
    if not labels:
        return given
    codes = np.column_stack([np.unique(each, return_inverse=True)[1] for each in labels])
    _, first_rows, groups = np.unique(codes, axis=0, return_index=True, return_inverse=True)
    first_row = first_rows[groups.reshape(-1)]
    order = np.argsort(first_row, kind="stable")
    if "step" in given and "episode" in given:
        by_step = np.lexsort((given["step"], first_row))
        # A step comes twice if the episodes' numbers start over, as in logs that were joined.
        if (_changes(first_row[by_step]) | _changes(given["step"][by_step])).all():
            order = by_step
    if (order == np.arange(rows)).all():
        return given
    warn("the rows of its episodes were not together or not in order, and are sorted by episode.")
    return dict(trees.take(given, order))


def _blocks_apart(episode: np.ndarray, env: np.ndarray, warn: Warn) -> np.ndarray:
    """Give each block of an env's rows its own label, since joined logs repeat theirs. Interleaved rows keep theirs."""
    by_env = np.argsort(env, kind="stable")
    starts = np.append(True, _changes(episode[by_env]) | _changes(env[by_env]))
    blocks = np.cumsum(starts) - 1
    is_interleaved = (np.bincount(blocks) == 1).mean() > 1 / 3
    if is_interleaved or len(set(zip(env[by_env][starts], episode[by_env][starts], strict=True))) == starts.sum():
        return episode
    warn(
        "labels of episodes come again in later blocks of rows, as in joined logs, so each block counts as an episode. "
        "If they are parts of one, add a column 'step'."
    )
    return np.asarray(blocks[np.argsort(by_env)])


def _before_final_observations(
    terminated: np.ndarray, is_last: np.ndarray, rewards: np.ndarray, warn: Warn
) -> np.ndarray:
    """Move RLDS's terminal flags from the row of the final observation to the step that led there."""
    final = terminated & is_last
    if not final.any() or rewards[is_last].any():  # With rewards, the last rows are steps.
        return terminated
    warn("its `is_last` rows have no reward, so as in RLDS, they count as final observations and not as steps.")
    return np.asarray(terminated & ~is_last | np.append(final[1:], False) & ~is_last)


def _ends(given: Columns, warn: Warn) -> tuple[np.ndarray, np.ndarray]:
    """Flag the rows that end an episode for good, and those after which the next row is not the next step."""
    none = np.zeros(len(given["rewards"]), bool)
    cut = given.get("timeouts", none).copy()
    if "terminals" in given:
        terminated = given["terminals"]
    else:
        terminated = given.get("dones", none) & ~cut
        if "dones" not in given:
            warn("it has no column 'terminals', so every episode counts as cut, and none as ended for good.")
        elif "timeouts" not in given:
            warn("every `done` counts as terminal. If some are time limits, flag those in a column 'timeouts'.")
    cut |= given.get("dones", none) | given.get("episode_ends", none)
    cut[:-1] |= given.get("episode_starts", none)[1:]
    for name in given.keys() & _LABELS:
        cut[:-1] |= _changes(given[name])
    if "step" in given:
        strides = np.diff(given["step"].astype(np.float64))
        within = strides[~(cut | terminated)[:-1]]
        is_count = "episode" in given and len(within) > 0 and np.median(within) == 1 and not (within % 1).any()
        cut[:-1] |= strides != 1 if is_count else strides < 0
    return terminated, cut


def _changes(column: np.ndarray) -> np.ndarray:
    return np.asarray(column[1:] != column[:-1])


def _jumps(columns: Columns, following: np.ndarray, ends: np.ndarray, warn: Warn) -> np.ndarray:
    """Flag the rows whose next observation is not the following row's, even if one of the two was rounded."""
    after = dict(trees.leaves(trees.take(columns["obs"], following)))
    next_obs = dict(trees.leaves(columns["next_obs"]))
    if {path: leaf.shape for path, leaf in after.items()} != {path: leaf.shape for path, leaf in next_obs.items()}:
        raise UsageError("the column 'next_observations' differs in its parts or shapes from 'observations'.")

    def rows_where(differs: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> np.ndarray:
        parts = [differs(leaf, after[path]).reshape(len(leaf), -1).any(axis=1) for path, leaf in next_obs.items()]
        return np.asarray(np.any(parts, axis=0))

    within = np.flatnonzero(~ends[:-1])
    if 2 * (jumps := rows_where(np.not_equal))[within].sum() <= len(within):
        return jumps
    if 2 * (beyond_rounding := rows_where(_differs_beyond_rounding))[within].sum() <= len(within):
        return beyond_rounding
    warn(
        f"in {jumps[within].sum():,} of {len(within):,} rows within episodes, the next observation is not the "
        "following row's, so each counts as the end of a cut episode. That is right if the rows were shuffled."
    )
    return jumps


def _differs_beyond_rounding(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """Allow each element of floats a hundredth of its range, and a thousandth of its size."""
    if theirs.dtype.kind != "f":
        return np.asarray(ours != theirs)
    return np.asarray(np.abs(ours - theirs) > 1e-2 * np.ptp(theirs, axis=0) + 1e-3 * np.abs(theirs))


def _check_not_inverted(terminated: np.ndarray, jumps: np.ndarray | None, warn: Warn) -> None:
    """Look for discounts of 1 and 0, which pass for flags but mean the opposite."""
    if terminated.all() or terminated.mean() <= 0.5:
        return
    problem = (
        f"{terminated.sum():,} of {len(terminated):,} rows are terminal. If the column holds discounts, in which 0 "
        "is the end, save `terminals == 0` in its place."
    )
    if jumps is not None and jumps[terminated].mean() < 0.5 and jumps[~terminated].all():
        raise UsageError(f"its episodes go on after terminal rows, and end at the others: {problem}")
    if terminated.mean() > 0.8:
        warn(problem)
