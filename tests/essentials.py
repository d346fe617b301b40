"""What must work on every system and with every version that setup.py allows. It uses nothing that Windows lacks.

pytest runs it only when it is named: by test_other_systems.py, `make lowest`, `make newest` and the GitHub workflow.
"""

import json
import signal
import threading
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from click.testing import CliRunner

from pipeline import load_policy
from pipeline.cli.main import main
from pipeline.system import portability
from tests.support.helpers import metrics, same_tensors
from tests.support.paced_env import paced_processes
from tests.support.processes import wait_until

CONFIG = """# Grüße aus Zürich
from tests.support.paced_env import Paced

class Mine(Paced):
    pass

config = dict(
    max_env_step=384,
    env=dict(id=Mine, num_envs=1),
    policy=dict(type="ALGORITHM", collect=dict(n_sample=32), model=dict(hidden_sizes=[16]), learn=dict(batch_size=32)),
    eval=dict(every=128, episodes=2),
    checkpoint=dict(every=64, keep=2),
)
"""
RUN = "runs/Zürich (µ → 1)"
ON_WINDOWS = not portability.CAN_PASS_DESCRIPTORS


def rlpipe(*arguments, code=0):
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


def config_file(algorithm):
    name = f"{Path.cwd().name}.py"  # A process tells the classes of its config files apart by the files' names.
    Path(name).write_text(CONFIG.replace("ALGORITHM", algorithm), encoding="utf-8")
    return name


@contextmanager
def ctrl_c_in_the_middle():
    def press():
        if wait_until(paced_processes, 600):
            portability.interrupt_main_thread(signal.SIGINT)

    Path("slow").touch()
    threading.Thread(target=press, daemon=True).start()
    yield
    Path("slow").unlink()


def steps_of(run_dir):
    return json.loads(Path(run_dir, "summary.json").read_bytes())["env_step"]


def assert_are_the_same_run(one, other):
    assert same_tensors(load_policy(one).state_dict(), load_policy(other).state_dict())
    assert metrics(one) == metrics(other)


def test_a_stopped_run_resumes_to_the_same_bits_and_is_evaluated_and_exported():
    # Rows this wide give checkpoints with files that are linked and mapped.
    arguments = config_file("dqn"), "policy.random_collect_size=32", "replay.size=400", "env.kwargs.width=4096"
    assert "update: fused" in rlpipe("check", *arguments)
    with ctrl_c_in_the_middle():
        rlpipe("train", *arguments, f"run_dir={RUN}", code=130)
    rlpipe("resume", RUN)
    rlpipe("train", *arguments, "run_dir=unbroken")
    assert_are_the_same_run(RUN, "unbroken")
    assert len(list(Path(RUN, "checkpoints").iterdir())) == 2
    rlpipe("eval", RUN, "--best")

    rlpipe("export", RUN, "--onnx", "policy.onnx")
    obs = np.random.default_rng(0).uniform(-1, 1, (8, 4096)).astype(np.float32)
    actions = onnxruntime.InferenceSession("policy.onnx").run(["action"], {"obs": obs})[0]
    assert actions.tolist() == [load_policy(RUN).act(each) for each in obs]


def test_a_stopped_set_of_seeds_is_saved_and_resumes_to_the_same_bits():
    with ctrl_c_in_the_middle():
        output = rlpipe("train", config_file("ppo"), f"run_dir={RUN}", "--seeds", "0", "checkpoint.every=0", code=130)
    assert "seed 0: a step of 20,000" in output
    assert len(list(Path(RUN).glob("seed_0/checkpoints/*"))) == 1
    rlpipe("resume", RUN)
    rlpipe("train", config_file("ppo"), "run_dir=unbroken")
    assert_are_the_same_run(f"{RUN}/seed_0", "unbroken")
    assert list(json.loads(Path(RUN, "results.json").read_bytes())["scores"]) == ["0"]


@pytest.mark.parametrize("manager", ["parallel", "async"])
def test_envs_run_in_workers_or_in_what_the_refusal_names(manager):
    arguments = "train", config_file("ppo"), "env.num_envs=2", "eval.every=0", "run_dir=run"
    fixes = {"parallel": "env.type=vector env.kwargs.vectorization_mode=async", "async": "env.backend=threading"}
    if ON_WINDOWS:
        assert fixes[manager] in rlpipe(*arguments, f"env.type={manager}", code=2)
    rlpipe(*arguments, f"env.type={manager}", *fixes[manager].split() * ON_WINDOWS)
    assert steps_of("run") >= 384


def test_a_launched_run_writes_to_shared_replay_or_is_refused():
    arguments = config_file("dqn"), "policy.random_collect_size=32", "env.kwargs.width=4096", "run_dir=run"
    launch = "launch", "--collectors=1", *arguments, "replay.size=400", "cluster.replay=direct"
    if ON_WINDOWS:
        assert "use `rlpipe train`" in rlpipe(*launch, code=2)
        assert "Use replay.storage=array" in rlpipe("train", *arguments, "replay.storage=memmap", code=2)
    else:
        rlpipe(*launch)
        assert steps_of("run") == 384
