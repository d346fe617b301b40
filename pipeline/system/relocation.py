"""Finds a run's files again after the run, or its whole project, has been moved."""

import os
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Relocation:
    """A run or a set of seeds that began in `began_in`, from `working_dir`, and is `now_in`."""

    began_in: str | None
    working_dir: str | None
    now_in: Path

    def moved_along(self, place: str | Path) -> Path:
        """Return where a place would be if it had been moved together with the run."""
        if self.began_in is None or Path(place).anchor != Path(self.began_in).anchor or ".." in Path(place).parts:
            return Path(place)
        return Path(os.path.normpath(self.now_in.resolve() / os.path.relpath(place, self.began_in)))

    def was_inside(self, place: str | Path) -> bool:
        return self.began_in is not None and Path(place).is_relative_to(self.began_in)

    def find_file(self, stored: str | None) -> Path | None:
        """Find a file where it was, where it would have moved with the run, or from the current directory."""
        if stored is None:
            return None
        file, moved = Path(stored), self.moved_along(stored)
        places = [moved, file] if self.was_inside(file) else [file, moved]
        if self.working_dir is not None and file.is_relative_to(self.working_dir) and ".." not in file.parts:
            places.append(Path.cwd() / file.relative_to(self.working_dir))
        places += [Path.cwd() / file.name, self.now_in.absolute() / file.name]
        return next((each for each in places if os.path.isfile(each)), None)

    def find_working_dir(self) -> str:
        """Return the folder that the run began in, or what has become of it, or else the current directory."""
        if self.working_dir is not None and os.path.isdir(self.working_dir):
            return self.working_dir
        if self.working_dir and self.began_in and Path(self.began_in).is_relative_to(self.working_dir):
            moved = self.moved_along(self.working_dir)
            if moved / Path(self.began_in).relative_to(self.working_dir) == self.now_in.resolve():
                return str(moved)
        return os.getcwd()
