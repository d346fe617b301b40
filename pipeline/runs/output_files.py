"""Files that commands make from runs. Each appears whole or not at all."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pipeline.kernel.errors import UsageError
from pipeline.system.portability import replace_path


@contextmanager
def replacing(file: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a path in a scratch folder, which takes the place of `file` if the block ends without an error.

    A place that can't be written to is refused before the block begins.
    """
    with writing(file):
        target = Path(file).expanduser().resolve()
        if target.exists() and not target.is_file():
            raise UsageError(f"{file} is a folder or a device. Pass the name of a file.")
        nearest = next(each for each in target.parents if each.exists())  # On the same disk, so that it is a rename.
        scratch = tempfile.TemporaryDirectory(prefix=".rlpipe-", dir=nearest)
    with scratch as folder:
        partial = Path(folder) / f"partial{Path(file).suffix.lower()}"
        yield partial
        with writing(file):
            target.parent.mkdir(parents=True, exist_ok=True)
            replace_path(partial, target)


@contextmanager
def writing(file: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"Can't write {file}: {error.strerror or error}. Choose another place.") from error
