"""Runs the essentials and the tests of portability where Linux pretends to be Windows or macOS."""

import subprocess
import sys

import pytest

from tests.support.helpers import ROOT
from tests.support.other_systems import variables_for


@pytest.mark.long
@pytest.mark.parametrize("system", ["windows", "macos"])
def test_the_essentials_work_without_the_calls_that_a_system_lacks(system, tmp_path):
    files = "tests/essentials.py", "tests/pipeline/system/test_portability.py"
    # Without pytest's filters, so that the profile's own hold.
    options = "-q", "-p", "no:warnings", "-p", "no:cacheprovider", f"--basetemp={tmp_path / 'inner'}"
    result = subprocess.run(
        [sys.executable, "-m", "pytest", *options, *files],
        cwd=ROOT,
        env=variables_for(system, tmp_path),
        capture_output=True,
        encoding="cp1252",
        errors="replace",
        timeout=600,
    )
    assert result.returncode == 0, result.stdout + result.stderr
