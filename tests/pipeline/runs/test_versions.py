"""The package versions that a run records."""

import json
import platform
import sys

import gymnasium

from pipeline.runs.versions import package_versions
from pipeline.training import resume_run
from tests.support.helpers import config, trained


def test_a_run_records_its_versions_and_a_resume_warns_of_others(caplog):
    origin = trained("ppo") / "origin.json"
    stored = json.loads(origin.read_text())
    assert stored["versions"].keys() >= {"rlpipe", "torch", "numpy", "numba"}
    assert (stored["versions"]["python"], stored["versions"]["gymnasium"]) == (
        platform.python_version(),
        gymnasium.__version__,
    )
    origin.write_text(json.dumps(stored | {"versions": stored["versions"] | {"numpy": "0.9"}}))
    resume_run(origin.parent)
    assert "began with numpy 0.9 (now" in caplog.text


def test_the_envs_own_package_is_among_the_versions(monkeypatch):
    import tests.support.toy_envs  # noqa: F401

    monkeypatch.setattr(sys.modules["tests"], "__version__", "7.1", raising=False)
    assert package_versions(config("ppo", {"env.id": "GlobalNoise-v0"}))["tests"] == "7.1"
