"""Tells whether a path still leads to the folder that a set of seeds has claimed."""

import os
from pathlib import Path
from typing import NamedTuple, Self

from pipeline.kernel.errors import TrainingError


class SetFolder(NamedTuple):
    """Make it while the folder is claimed, which keeps a new folder from getting the same `identity`."""

    path: Path
    identity: str

    @classmethod
    def at(cls, path: Path) -> Self:
        status = os.stat(path)
        return cls(path, f"{status.st_dev}:{status.st_ino}")

    def is_in_place(self) -> bool:
        try:
            return self == self.at(self.path)
        except (FileNotFoundError, NotADirectoryError):
            return False
        except OSError:  # A network drive may fail to answer for a moment.
            return True

    def check(self) -> None:
        """Raise if the folder is gone, or another has taken its name."""
        if not self.is_in_place():
            raise self.loss()

    def loss(self) -> TrainingError:
        return TrainingError(
            f"{self.path} was deleted or moved while its seeds were training, so they have stopped. "
            "If it was moved, they have saved there. Go on with: rlpipe resume NEW_PLACE"
        )
