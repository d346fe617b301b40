"""HDF5 files with one array for each column, as D4RL's are."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from pipeline.datasets.columns import StoredColumn
from pipeline.system.imports import import_extra


@contextmanager
def open_hdf5(path: Path) -> Iterator[dict[str, StoredColumn]]:
    h5py = import_extra("h5py", "offline", "reading HDF5")
    with h5py.File(path, "r") as file:
        names: list[str] = []
        file.visit_links(names.append)
        arrays = {name: each for name in names if isinstance(each := file[name], h5py.Dataset)}
        yield {name: StoredColumn(each.nbytes, partial(np.asarray, each)) for name, each in arrays.items()}
