"""Asks an env what other goals would have meant, whether or not its functions take batches."""

from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from pipeline import UsageError
from pipeline.data import trees
from pipeline.data.trees import Tree
from pipeline.envs import EnvManager

_TRIAL_ROWS = 256


class Goals(NamedTuple):
    """The arguments of a goal function, with a row for each step."""

    achieved: Tree
    desired: Tree
    infos: list[dict[str, Any]]

    def row(self, index: int) -> tuple[Tree, Tree, dict[str, Any]]:
        achieved, desired = (trees.map_leaves(lambda leaf: leaf[index].copy(), each) for each in self[:2])
        return achieved, desired, self.infos[index]


class GoalFunction:
    """One of the env's methods `compute_reward`, `compute_terminated` and `compute_truncated`.

    It is asked for whole batches for as long as those answers agree with its answers for single rows: for each of the
    first rows, and later for a few of each batch. After that it is asked row by row.
    """

    def __init__(self, env: EnvManager, name: str) -> None:
        self._env, self._name = env, name
        self._takes_batches, self._rows_compared = True, 0

    def __call__(self, goals: Goals) -> np.ndarray:
        """Return one number for each row."""
        rows = len(goals.infos)
        if self._takes_batches:
            answers = self._for_batch(goals)
            if answers is not None and all(self._agrees(goals, row, answers[row]) for row in self._to_compare(answers)):
                return answers
            self._takes_batches = False
        return np.array([self._for_row(goals, row) for row in range(rows)])

    def state_dict(self) -> dict[str, int]:
        return {"takes_batches": self._takes_batches, "rows_compared": self._rows_compared}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._takes_batches, self._rows_compared = bool(state["takes_batches"]), state["rows_compared"]

    def _for_batch(self, goals: Goals) -> np.ndarray | None:
        with suppress(Exception):  # The error for a single row will say more.
            copies = (trees.map_leaves(np.copy, each) for each in goals[:2])
            return self._ask(*copies, goals.infos).reshape(len(goals.infos))
        return None

    def _to_compare(self, answers: np.ndarray) -> list[int]:
        if self._rows_compared < _TRIAL_ROWS:
            self._rows_compared += len(answers)
            return list(range(len(answers)))
        return sorted({0, len(answers) - 1, int(answers.argmin()), int(answers.argmax())})  # The last is at its goal.

    def _agrees(self, goals: Goals, row: int, answer: float) -> bool:
        with suppress(Exception):  # It may take nothing but batches.
            return bool(np.isclose(self._ask(*goals.row(row)).item(), answer, rtol=1e-4, atol=1e-6))
        return True

    def _for_row(self, goals: Goals, row: int) -> float:
        try:
            answer = self._ask(*goals.row(row))
        except Exception as error:
            error.add_note(f"hindsight gives {self._name} two goals, and an info with only the keys in env.info_keys.")
            raise
        if answer.size != 1 or not np.isfinite(answer).all():
            raise UsageError(f"hindsight: the env's {self._name} gave {answer} for one goal. It must give one number.")
        return float(answer.item())

    def _ask(self, *arguments: object) -> np.ndarray:
        env_ids = self._env.ready.env_id[:1].tolist()
        try:
            answers = self._env.call(self._name, *arguments, env_ids=env_ids)
        except UsageError:  # Some vector envs are addressed only as a whole.
            answers = self._env.call(self._name, *arguments)
        return np.asarray(answers[0], np.float64)
