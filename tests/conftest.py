import gc
import os
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support.imported import forget_modules_in

os.environ.setdefault("RLPIPE_CACHE_DIR", str(Path(__file__).parents[1] / ".pytest_cache" / "rlpipe"))
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")


def pytest_collection_finish():
    gc.freeze()  # Or each full search for cycles goes through all the modules and tests again.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    """Afterwards, forget the modules in that folder, since other tests write modules of the same names."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    imported_before = set(sys.modules)
    yield
    forget_modules_in(tmp_path, set(sys.modules) - imported_before)
