"""Notices in a resume that a dataset in replay has changed."""

from pipeline import declare
from pipeline.datasets.fingerprint import Fingerprint, changed_columns, check_unchanged
from pipeline.kernel.errors import log


@declare(state_name="demonstrations")
class DemonstrationRecord:
    """The fingerprints of the datasets in a buffer, by their config keys, as a part of each checkpoint."""

    def __init__(self, fingerprints: dict[str, Fingerprint], *, checkpoints_hold_rows: bool) -> None:
        self._fingerprints, self._holds_rows = dict(fingerprints), checkpoints_hold_rows

    def state_dict(self) -> dict[str, object]:
        return {"fingerprints": self._fingerprints, "holds_rows": self._holds_rows}

    def load_state_dict(self, state: dict[str, dict[str, Fingerprint]]) -> None:
        for key, then in state["fingerprints"].items():
            if (now := self._fingerprints.get(key)) is None:
                continue
            if not (state["holds_rows"] and self._holds_rows):
                check_unchanged(key, then, now)
            elif changed := changed_columns(then, now):
                log.warning("%s: the dataset has changed in %s. The run goes on with its own rows.", key, changed)
                self._fingerprints[key] = then
