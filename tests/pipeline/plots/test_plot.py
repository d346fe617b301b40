import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from pipeline.plots.curves import curve_of
from pipeline.plots.grouping import grouped
from pipeline.plots.logged_runs import read_runs
from pipeline.plots.plot import plot_runs
from pipeline.runs.json_files import write_json
from tests.support.helpers import ROOT, config, python
from tests.support.outputs import refusal, rlpipe


def logged(folder, values, overrides=None, algorithm="ppo", metric="episode_return", tail=""):
    Path(folder).mkdir(parents=True)
    write_json(Path(folder, "config.json"), config(algorithm, {"run_dir": folder} | (overrides or {})))
    lines = [json.dumps({"env_step": 100 * step, metric: value}) + "\n" for step, value in enumerate(values, 1)]
    Path(folder, "metrics.jsonl").write_text("".join(lines) + tail)


def test_seeds_form_a_group_and_labels_say_what_differs():
    logged("all/slow/seed_0", [1], {"policy.learn.lr": 0.001})
    logged("all/slow/seed_1", [1], {"policy.learn.lr": 0.001, "seed": 1, "max_env_step": 999, "log.every": 5})
    logged("all/fast", [1], {"policy.learn.lr": 0.01})
    logged("all/other", [1], algorithm="dqn")
    logged("elsewhere", [1], {"env.id": "Acrobot-v1"})
    panels = grouped(read_runs(["all", "elsewhere", "all/slow/seed_0/"]))
    assert {env: {label: len(runs) for label, runs in groups.items()} for env, groups in panels.items()} == {
        "CartPole-v1": {"ppo, lr=0.001": 2, "ppo, lr=0.01": 1, "dqn": 1},
        "Acrobot-v1": {"ppo": 1},
    }


def test_runs_of_unequal_length_with_torn_lines_and_nulls_are_averaged(caplog):
    logged("runs/long", [0, None, 20, 30])
    logged("runs/torn", [10, 20], {"seed": 1}, tail='{"env_step": 300, "episode_ret')
    logged("runs/empty", [None])
    curve = plot_runs(["runs"], "curves.png")["CartPole-v1"]["ppo (2 runs)"]
    assert (curve.steps.tolist(), curve.runs.tolist()) == ([100, 200, 300, 400], [2, 2, 1, 1])
    assert (curve.low.tolist(), curve.mean.tolist()) == ([0, 10, 20, 30], [5, 15, 20, 30])
    assert curve.high.tolist() == [10, 20, 20, 30]
    assert caplog.messages == ["runs/empty has logged no episode_return, so it is left out."]
    with Image.open("curves.png") as image:
        assert (np.asarray(image.convert("RGB")) == (31, 119, 180)).all(axis=2).sum() > 100


def test_a_repeated_seed_counts_once(caplog):
    logged("runs/a", [1])
    logged("runs/b", [1, 2])
    logged("runs/c", [5], {"seed": 1})
    assert [run.path.name for run in grouped(read_runs(["runs"]))["CartPole-v1"]["ppo"]] == ["b", "c"]
    assert caplog.messages == ["runs/a repeats runs/b, with the same seed, so it is left out."]


def test_the_band_is_that_of_the_mean_and_long_series_are_averaged():
    levels = np.random.default_rng(0).standard_normal(100)
    steps = np.arange(1000.0)
    curve = curve_of([np.column_stack([steps, level + np.resize([2, -2, 1, -1, 0], 1000)]) for level in levels])
    assert curve.mean == pytest.approx(np.full(200, levels.mean()))
    assert curve.high - curve.low == pytest.approx(np.full(200, 2 * 1.96 * levels.std() / 10), rel=0.1)


def test_a_panel_for_each_env_of_stored_runs():
    result = rlpipe("plot", ROOT / "tests/stored/format_1", "-o", "new/curves.svg", "--metric", "train_iter")
    assert result.exit_code == 0
    drawn = Path("new/curves.svg").read_text()
    assert all(f">{text}<" in drawn for text in ("CartPole-v1", "Pendulum-v1", "sac (1 run)", "train_iter"))


def test_bad_input_is_refused_with_a_hint():
    logged("run", [1, 2], metric="loss")
    Path("curves.png").write_text("older")
    assert "Try 'loss'" in refusal("plot", "run", "-o", "curves.png", "--metric", "los")
    assert "eval.every" in refusal("plot", "run", "-o", "curves.png", "--metric", "eval_value")
    assert "does not exist" in refusal("plot", "run", "nowhere", "-o", "curves.png")
    assert ".png, .svg" in refusal("plot", "run", "-o", "curves")
    Path("run/metrics.jsonl").unlink()
    assert "nothing yet" in refusal("plot", "run", "-o", "curves.png")


def test_the_commands_load_without_the_large_libraries():
    code = "import sys, pipeline.cli.outputs; print(sorted({'torch', 'matplotlib', 'numpy'} & set(sys.modules)))"
    assert python("-c", code).stdout == "[]\n"


def test_a_long_log_is_read_in_memory_that_does_not_grow_with_it():
    logged("run", [])
    with open("run/metrics.jsonl", "w") as file:
        file.writelines(
            f'{{"env_step": {step}, "loss": {2 * step}, "note": "{"x" * 500}"}}\n' for step in range(20_000)
        )
    tracemalloc.start()
    series = read_runs(["run"], ["loss"])[0].series("loss")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    # The 20,000 points of a 10 MB file have become means of 2 in a row.
    assert (len(series), series[0].tolist(), series[-1].tolist()) == (10_000, [0.5, 1], [19_998.5, 39_997])
    assert peak < 5e6
