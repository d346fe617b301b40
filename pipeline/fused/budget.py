"""Decides when capturing a step again is not worth its cost. A resumed run must decide alike, so this has a state."""

from collections import Counter
from collections.abc import Hashable
from typing import TypedDict

_COST = 100  # Of a capture, in calls.
_MOST_DEBT = 8 * _COST
_PAUSE = 5_000
_FREE_SHAPES, _MOST_SHAPES, _MOST_COUNTED = 8, 64, 2_048
_SIGHTINGS = 30


class BudgetState(TypedDict):
    debts: list[int]
    cause: str
    shapes: list[int]
    sightings: list[list[int]]


class Budget:
    """Limits how often a step is captured, and for how many shapes.

    Attributes:
        debt: The cost of recent captures that calls have not yet paid back.
        pause: For how many more calls the step runs eagerly, because of `cause`.
    """

    def __init__(self) -> None:
        self.debt = self.pause = self.since_charge = 0
        self.cause = ""
        self._shapes: list[int] = []
        self._sightings = Counter[int]()
        self._captured, self._is_resumed = set[Hashable](), False

    @property
    def has_history(self) -> bool:
        return bool(self.debt or self._shapes)

    def admits(self, signature: int) -> bool:
        """Tell whether to compile for these shapes: the first few at once, and others when they have come often."""
        if signature in self._shapes:
            return True
        if len(self._shapes) >= _FREE_SHAPES:
            if signature in self._sightings or len(self._sightings) < _MOST_COUNTED:
                self._sightings[signature] += 1
            if self._sightings[signature] < _SIGHTINGS or len(self._shapes) >= _MOST_SHAPES:
                return False
        self._shapes.append(signature)
        return True

    def pay(self) -> str | None:
        """Count a call while there is a debt, and return why it must run eagerly, if it must."""
        self.since_charge += 1
        if self.pause:
            self.pause -= 1
            return self.cause
        self.debt -= 1
        return None

    def charge(self, signature: Hashable, cause: str | None) -> None:
        """Count a capture that this has caused. One change counts once, however many shapes it makes stale."""
        # A resumed run can't know the cause that an unbroken one would find right after another.
        is_repeat, self._is_resumed = self._is_resumed and self.debt and self.since_charge == 1, False
        if is_repeat or (cause and signature in self._captured):
            self.debt, self.cause, self.since_charge = self.debt + _COST, cause or self.cause, 0
            self._captured.clear()
        self._captured.add(signature)
        if self.debt > _MOST_DEBT:
            self.debt, self.pause, self.since_charge = _MOST_DEBT - _COST, _PAUSE, -_PAUSE

    def state_dict(self) -> BudgetState:
        debts = [self.debt, self.pause, self.since_charge] if self.debt else [0, 0, 0]
        sightings = [list(each) for each in self._sightings.items()]
        return BudgetState(debts=debts, cause=self.cause * bool(self.debt), shapes=[*self._shapes], sightings=sightings)

    def load_state_dict(self, state: BudgetState | None) -> None:
        state, self._is_resumed = state or Budget().state_dict(), True
        (self.debt, self.pause, self.since_charge), self.cause = state["debts"], state["cause"]
        self._shapes, self._sightings = [*state["shapes"]], Counter(dict(state["sightings"]))  # type: ignore[arg-type]
