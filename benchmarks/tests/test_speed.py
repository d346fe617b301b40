"""The choice of peers in `make bench`, and its check that they do the same work."""

from dataclasses import replace

import click
import pytest
from click.testing import CliRunner

from benchmarks import release, rltools_build, speed
from benchmarks.sides import run_rlpipe
from benchmarks.workloads import RELEASE, WORKLOADS, Measurement
from pipeline import load_config


@pytest.fixture
def measured(monkeypatch, tmp_path):
    """The runs that were asked for, of which none is made. Every peer counts as installed."""
    runs = []

    def measure(name, side, seed):
        runs.append((name, side))
        steps = WORKLOADS[name].steps_on(side)
        return Measurement(steps, round(steps * WORKLOADS[name].updates_per_step), 1, 1, 1)

    monkeypatch.setattr(speed, "measure", measure)
    monkeypatch.setattr(speed, "find_spec", lambda module: module)
    monkeypatch.setattr(speed, "REJAX_VENV", tmp_path)
    (tmp_path / ".installed").touch()
    monkeypatch.setattr(speed, "loop_overhead", lambda middleware: 1)
    monkeypatch.setattr(speed.floor, "rate", lambda workload: 1)
    return runs


def bench(*arguments):
    return CliRunner().invoke(speed.main, [*arguments, "--pairs", "1"])


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_workload_is_a_valid_config_and_its_peers_differ_only_in_overrides(name):
    ours = WORKLOADS[name]
    load_config({}, ours.config() | {"max_env_step": ours.steps})
    for peer in ours.peers:
        assert peer.side in speed.NEEDS
        assert replace(WORKLOADS[peer.workload or name], peers=ours.peers, overrides=ours.overrides) == ours


def test_only_the_chosen_peers_run_each_on_its_own_workload(measured):
    result = bench("dqn-cartpole", "ppo-adamw", "--peer", "SB3", "--peer", "rlpipe")
    assert measured == [
        *(("dqn-cartpole", "rlpipe"), ("dqn-cartpole", "SB3")),
        *(("ppo-adamw", "rlpipe"), ("ppo-cartpole", "rlpipe")),
    ]
    assert "| rlpipe on ppo-cartpole |" in result.stdout
    assert "It is compared with RLtools" in bench("sac-small", "--peer", "SB3").stderr


def test_a_workload_and_its_variants_share_each_round_of_runs(measured):
    names = ["ppo-cartpole", "dqn-cartpole", "own-model", "ppo-adamw"]
    result = CliRunner().invoke(speed.main, [*names, "--peer", "SB3", "--peer", "rlpipe", "--pairs", "2"])
    ppo = [("ppo-cartpole", "rlpipe"), ("ppo-cartpole", "SB3"), ("own-model", "rlpipe"), ("ppo-adamw", "rlpipe")]
    assert measured == 2 * ppo + 2 * [("dqn-cartpole", "rlpipe"), ("dqn-cartpole", "SB3")]
    assert result.stdout.count("x, missed") == 3  # All sides are as fast here, which is enough only for ppo-adamw.


def test_a_peer_that_cannot_run_is_left_out_or_if_asked_for_is_an_error(measured, monkeypatch, tmp_path):
    monkeypatch.setattr(rltools_build.shutil, "which", lambda name: None)
    monkeypatch.setattr(release, "CACHE", tmp_path)
    monkeypatch.setattr(release, "RELEASE", "no-such-commit")
    result = bench()
    assert result.exit_code == 0
    assert "RLtools is left out" in result.stderr
    assert f"{RELEASE} is left out" in result.stderr
    assert {side for _, side in measured} == set(speed.NEEDS) - {"RLtools", RELEASE}
    asked = bench("--peer", "RLtools")
    assert (asked.exit_code, asked.stdout) == (1, "")
    assert "RLtools can't run" in asked.stderr


def test_rejax_without_its_venv_names_the_command_that_builds_it(measured):
    (speed.REJAX_VENV / ".installed").unlink()
    assert "`make rejax`" in bench("--peer", "Rejax").stderr


@pytest.mark.parametrize("has_it", [True, False])
def test_bfloat16_is_measured_only_on_a_cpu_that_has_it(measured, monkeypatch, has_it):
    monkeypatch.setattr("pipeline.fused.bfloat16.has_bfloat16", lambda device: has_it)
    result = bench("ppo-atari-bfloat16")
    assert measured == [("ppo-atari-bfloat16", "rlpipe"), ("ppo-atari", "SB3")] * has_it
    assert ("| skipped: this CPU has no bfloat16 |" in result.stdout) != has_it


@pytest.mark.parametrize(("steps", "updates"), [(20_000, 5_000), (40_000, 9_999)])
def test_other_steps_or_updates_are_refused(steps, updates):
    with pytest.raises(click.ClickException, match="40,000 env steps and 10,000 updates"):
        speed.check_work("dqn-layernorm", "SB3", Measurement(steps, updates, 1, 1, 1))


@pytest.mark.long
@pytest.mark.parametrize(
    "name", [name for name, each in WORKLOADS.items() if each.peers[0].workload and not each.is_atari]
)
def test_a_changed_workload_trains(name):
    workload = replace(WORKLOADS[name], steps=4 * WORKLOADS[name].collect)
    found = run_rlpipe(workload, seed=0)
    assert (found.env_steps, found.updates) == (workload.steps, workload.steps * workload.updates_per_step)
