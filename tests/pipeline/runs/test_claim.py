"""A run stays in one place, and harms no other, whatever happens to its directory or its working directory."""

import os
import shutil
from pathlib import Path

import pytest

import pipeline
from pipeline import ConfigError, Task, TrainingError, current_task, declare
from pipeline.runs.directory import open_run
from pipeline.training import resume_run, train
from tests.support.resumable import outcome, resumable, standard
from tests.support.toy_envs import Drift

PLAIN = {"fused": False, "run_dir": "run"}


def with_event(event, overrides=None):
    """A config of a run in which `event()` happens once, at step 56."""

    def recipe(cfg):
        standard(cfg)
        current_task().use(declare()(lambda ctx: ctx.env_step == 56 and event()))

    return resumable("ppo", PLAIN | {"recipe": recipe} | (overrides or {}))


def files_in(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    train(cfg := resumable("ppo", PLAIN | {"run_dir": tmp_path_factory.mktemp("undisturbed") / "run"}))
    return cfg.run_dir


def empty(folder):
    for path in Path(folder).iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()


@pytest.mark.parametrize("remove", [shutil.rmtree, empty])
@pytest.mark.parametrize("keep", [1, 3])
def test_a_run_whose_directory_was_given_to_another_stops_and_harms_nothing(remove, keep, undisturbed):
    def take_over():
        remove("run")
        shutil.copytree(undisturbed, "run", dirs_exist_ok=True)
        before.update(files_in("run"))

    before = {}
    with pytest.raises(TrainingError, match="was deleted during the run, and now holds another run"):
        train(with_event(take_over, {"checkpoint.keep": keep}))
    assert files_in("run") == before


def test_a_deleted_directory_is_not_made_again():
    with pytest.raises(TrainingError, match="was deleted during the run"):
        train(with_event(lambda: shutil.rmtree("run")))
    assert not Path("run").exists()


def test_a_directory_that_is_moved_is_followed(undisturbed, caplog):
    def rename():
        os.rename("run", "renamed")
        shutil.copytree(undisturbed, "run")

    result = pipeline.train(with_event(rename))
    assert (result["run_dir"], "has been moved to" in caplog.text) == (str(Path("renamed").resolve()), True)
    assert outcome("renamed") == outcome(undisturbed)
    assert list(files_in("run").values()) == [
        Path(undisturbed, *path.parts[1:]).read_bytes() for path in files_in("run")
    ]


@pytest.mark.parametrize("replacement", [None, "saved by an editor\n"])
def test_a_run_survives_the_loss_of_its_metrics_file(replacement, undisturbed):
    def replace():
        os.unlink("run/metrics.jsonl")
        if replacement:
            Path("run/metrics.jsonl").write_text(replacement)

    train(with_event(replace))
    assert outcome("run") == outcome(undisturbed)
    assert [path.read_text() for path in Path("run").glob("metrics.replaced.jsonl")] == [replacement] * bool(
        replacement
    )


def test_a_link_that_is_pointed_elsewhere_does_not_move_the_run(undisturbed):
    def point_elsewhere():
        os.unlink("latest")
        os.symlink("second", "latest")

    os.mkdir("first"), os.mkdir("second"), os.symlink("first", "latest")
    train(with_event(point_elsewhere, {"run_dir": "latest/run"}))
    assert (outcome("first/run"), os.listdir("second")) == (outcome(undisturbed), [])


class Wanderer(Drift):
    """Changes the working directory when it is built, as simulators do to find their assets."""

    def __init__(self, assets, **options):
        super().__init__(**options)
        os.chdir(assets)


def test_an_env_that_changes_the_working_directory_does_not_move_the_run(tmp_path):
    (assets := tmp_path / "assets").mkdir()
    env = {"env.id": Wanderer, "env.kwargs.assets": str(assets), "env.max_episode_steps": 20}
    assert pipeline.train(resumable("ppo", PLAIN | env))["run_dir"] == str(tmp_path / "run")
    assert resume_run(tmp_path / "run", ["max_env_step=210"])["env_step"] == 210
    assert os.listdir(assets) == []


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
@pytest.mark.parametrize("file", ["origin.json", "config.json"])
def test_a_disk_that_is_full_from_the_start_gives_no_resume_command_and_leaves_the_name_free(file):
    os.mkdir("run"), os.symlink("/dev/full", f"run/.{file}.partial")
    with Task().start(), pytest.raises(ConfigError, match="No space left on device") as refused:
        open_run("run", {})
    assert "resume" not in str(refused.value)
    with Task().start():
        assert open_run("run", {}).path == Path("run").resolve()
