"""What every backend must do, with real processes, real raylets, real torchrun agents and submitit's local executor."""

import json
import signal
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support.clusters import HALF_CPUS, LOOPBACK, torchrun, two_namespaces, two_raylets
from tests.support.helpers import ROOT, metrics
from tests.support.launcher import PROBE, Launcher, assert_episodes_are_unbroken, notes
from tests.support.processes import is_alive, wait_until

SLURM = ["--backend=slurm", "cluster.slurm.executor=local"]


def on_ray(raylets):
    return Launcher("--backend=ray", f"--address={raylets.address}", *HALF_CPUS, env=raylets.env)


@pytest.fixture(scope="module")
def raylets():
    with two_raylets(PYTHONPATH=str(ROOT)) as started:
        yield started


@pytest.fixture
def launch(request):
    if request.param == "ray":
        return on_ray(request.getfixturevalue("raylets"))
    return Launcher(*SLURM) if request.param == "slurm" else Launcher(f"--backend={request.param}")


def on(*backends):
    return pytest.mark.parametrize("launch", backends, indirect=True)


def summary():
    return json.loads(Path("run/summary.json").read_text())


def assert_a_sound_run():
    ends = [notes(node, "roles")[0] for node in range(3)]
    assert [(end["roles"], end["has_envs"]) for end in ends] == [
        (["evaluator", "learner"], False),
        *[(["collector"], True)] * 2,
    ]
    assert [(end["heard"], end["finish"]) for end in ends] == [([0, 1, 2], True)] * 3
    batches = notes(0, "obs")
    assert [(batch["end_idx"], batch["ranks"]) for batch in batches] == [([1, 3, 5, 7], [0, 1])] * 6  # Case 28.
    assert [batch["seen"] for batch in batches] == [[[value, value]] * 8 for value in range(1, 7)]  # Case 26.
    assert_episodes_are_unbroken(batches)
    assert (summary()["env_step"], summary()["env_episode"], summary()["train_iter"]) == (48, 8, 6)


def assert_all_ended():
    pids = [record["pid"] for node in range(3) for record in notes(node, "pid")]
    assert wait_until(lambda: not any(map(is_alive, pids)), 30)


@on("process", "ray", "torch", "slurm")
def test_cases_26_and_28_a_script_runs_split_by_role(launch):
    launch(PROBE)
    assert_a_sound_run()
    assert_all_ended()
    assert "--backend=ray" not in launch.options or len({notes(node, "pid")[0]["raylet"] for node in range(3)}) == 2


@pytest.mark.parametrize("apart", [False, True], ids=["loopback", "namespaces"])
def test_separate_torchrun_agents(apart):
    with ExitStack() as stack:
        try:
            one, other = stack.enter_context(two_namespaces()) if apart else (LOOPBACK, LOOPBACK)
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("this machine can't make network namespaces")
        results = torchrun(
            [one, other, other], ["launch", PROBE, "--collectors=2", "--backend=torch"], env=Launcher().env
        )
    assert [result.returncode for result in results] == [0] * 3, [result.stderr for result in results]
    assert_a_sound_run()


@on("process", "ray", "torch", "slurm")
def test_an_error_on_a_collector_reaches_the_launcher(launch):
    said = launch(PROBE, "custom.fault=raise", code=1).stderr
    assert all(part in said for part in ("collector 1", "KeyError: 'on fire'", "in on_collector"))
    assert_all_ended()


@on("process", "ray")
@pytest.mark.parametrize(("fault", "said"), [("SIGKILL", "has died"), ("SIGSTOP", "has stopped answering")])
def test_case_25_a_lost_collector_is_replaced(launch, fault, said):
    result = launch(PROBE, f"custom.fault={fault}", *["cluster.timeout=10"] * (fault == "SIGSTOP"))
    assert f"collector 1 (node 2) {said}. Replacing it" in result.stderr
    batches = notes(0, "obs")
    assert [batch["seen"] for batch in batches] == [[[value, value]] * 8 for value in range(1, 7)]
    assert_episodes_are_unbroken(batches)
    assert [row[2] for row in batches[2]["obs"]] == [4, 0, 4, 0, 0, 1, 0, 1]  # Its episodes were under way.
    assert_all_ended()


def test_a_run_outlives_a_lost_raylet():
    with two_raylets(PYTHONPATH=str(ROOT)) as raylets:
        launch = on_ray(raylets)
        command = launch.command(
            "launch", PROBE, "--collectors=2", *launch.options, "max_env_step=240", "custom.sleep=0.02"
        )
        with subprocess.Popen(
            [*command, "cluster.timeout=8"], env=launch.env, stderr=subprocess.PIPE, text=True
        ) as process:
            assert wait_until(lambda: Path("node0.jsonl").exists() and notes(0, "obs"), 120)
            raylets.kill_second()
            said = process.communicate(timeout=120)[1]
    assert (process.returncode, "The collector" in said, summary()["env_step"] >= 240) == (0, True, True), said
    assert_episodes_are_unbroken(notes(0, "obs"))


def test_on_torch_a_lost_rank_is_named_and_the_run_can_be_resumed():
    launch = Launcher("--backend=torch")
    assert "collector 1 (rank 2) has died" in launch(PROBE, "custom.fault=SIGKILL", code=1).stderr
    assert_all_ended()
    assert launch.rlpipe("resume", "run").returncode == 0
    assert [batch["seen"][0][0] for batch in notes(0, "obs")] == [1, 2, 3, 4, 5, 6]


@on("process", "ray")
def test_a_dead_learner_ends_all_nodes_and_resume_goes_on_with_the_same_roles(launch):
    launch(PROBE, "custom.learner_fault=SIGKILL", code=1 if "--backend=ray" in launch.options else -signal.SIGKILL)
    assert_all_ended()
    assert launch.rlpipe("resume", "run").returncode == 0
    batches = notes(0, "obs")
    assert [(batch["seen"][0][0], batch["ranks"]) for batch in batches] == [
        (each, [0, 1]) for each in (1, 2, 3, 3, 4, 5, 6)
    ]
    assert_episodes_are_unbroken(batches)


@on("process", "ray")
def test_sigterm_saves_a_launched_run(launch):
    command = launch.command("launch", PROBE, "--collectors=2", *launch.options, "max_env_step=1e9")
    with subprocess.Popen(command, env=launch.env, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert wait_until(lambda: Path("node0.jsonl").exists() and len(notes(0, "obs")) > 1, 120)
            process.terminate()
            said = process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert (process.returncode, "rlpipe resume" in said) == (143, True), said
    assert_all_ended()


def test_a_preempted_slurm_job_is_requeued_and_resumed():
    Launcher(*SLURM)(PROBE, "custom.learner_fault=SIGUSR2", "custom.sleep=0.02")
    assert len(notes(0, "pid")) == 2
    assert [batch["seen"][0][0] for batch in notes(0, "obs")] == [1, 2, 3, 4, 5, 6]


@on("process", "ray")
def test_collectors_write_straight_to_replay(launch):
    settings = ["cluster.replay=direct", "replay.sampler=prioritized", "policy.learn.update_per_collect=4"]
    launch("cartpole_dqn", *settings, "max_env_step=1512", "run_dir=run", "eval.every=0", "log.every=1")
    assert (summary()["env_step"], summary()["train_iter"]) == (1512, 12)
    assert metrics("run")[-1]["episode_return"] > 0
    (manifest,) = Path("run/checkpoints").glob("*/manifest.json")
    assert "columns.0" in json.loads(manifest.read_text())["components"]["state.replay"]["state"]["memory"]["arrays"]


def test_case_27_too_few_cpus_and_an_env_that_the_workers_lack(raylets):
    launch, began = on_ray(raylets), time.monotonic()
    said = launch("cartpole_ppo", "cluster.cpus.collector=1", "cluster.cpus.learner=1", collectors=7, code=2).stderr
    assert ("needs 8 CPUs" in said, "7 x 1 for the collector role" in said, time.monotonic() - began < 30) == (
        True,
    ) * 3
    for folder in ("project", "elsewhere"):
        Path(folder).mkdir()
    Path("elsewhere/own_env.py").write_text("import tests.support.toy_envs")
    Path("project/mine.py").write_text("config = dict(env=dict(id='own_env:Counter-v0'), policy=dict(type='ppo'))")
    launch.env["PYTHONPATH"] += f":{Path('elsewhere').resolve()}"
    command = launch.command("launch", "mine.py", "--collectors=1", *launch.options)
    result = subprocess.run(command, capture_output=True, text=True, env=launch.env, cwd="project", timeout=120)
    assert (result.returncode, "collector 0" in result.stderr, "can't import 'own_env'" in result.stderr) == (
        2,
        True,
        True,
    ), result.stderr


def test_without_an_address_ray_starts_a_cluster_of_its_own():
    Launcher("--backend=ray")(PROBE)
    assert_a_sound_run()
