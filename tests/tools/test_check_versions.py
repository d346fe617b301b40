"""The lower bounds, as `make lowest` reads them."""

from importlib.metadata import version

import pytest
from packaging.requirements import Requirement

from tools.check_versions import declared_requirements, lowest_pin


def test_every_requirement_has_a_lower_bound_that_the_tested_version_meets():
    pins = {pin.partition("==")[0] for pin in map(lowest_pin, declared_requirements())}
    assert pins > {"torch", "safetensors", "onnxscript"}
    assert [
        each for each in map(Requirement, declared_requirements()) if version(each.name) not in each.specifier
    ] == []


def test_a_lower_bound_becomes_an_exact_pin():
    assert lowest_pin("numpy>=2; os_name == 'nt'") == "numpy==2; os_name == 'nt'"
    with pytest.raises(SystemExit, match="onnx needs a lower bound"):
        lowest_pin("onnx")
