import os
import threading
import time
from contextlib import closing
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

from pipeline import ConfigError, UsageError
from pipeline.envs import EnvError, ParallelEnvManager, make_env_manager
from tests.support.helpers import config, python
from tests.support.toy_envs import Counter, Reporting

SCRIPT = """
import gymnasium as gym
from pipeline import load_config
from pipeline.envs import ParallelEnvManager, make_env_manager
from tests.support.toy_envs import Reporting
import torch

print("the script ran")

class Mine(Reporting):
    pass

gym.register("Mine-v0", entry_point="__main__:Mine")
cfg = load_config(dict(env=dict(id="Mine-v0", type="parallel", num_envs=2), policy=dict(type="dqn")))
for env in (ParallelEnvManager([lambda: Mine(length=9)] * 2), make_env_manager(cfg)):
    print(env.call("has_imported", "torch"), env.get_attr("length"))
"""


@pytest.mark.long
def test_workers_run_lambdas_and_a_scripts_classes_without_the_script_or_torch():
    Path("script.py").write_text(SCRIPT)
    result = python("-W", "error", "script.py")
    assert (result.stdout, result.stderr) == ("the script ran\n[False, False] [9, 9]\n[False, False] [3, 3]\n", "")
    assert not any(Path("/proc", path.stem.split("-")[1]).exists() for path in Path().glob("worker-*"))


@pytest.mark.parametrize("kind", ["parallel", "async"])
def test_envs_per_worker_affinity_and_init_fn(kind):
    first, last = min(os.sched_getaffinity(0)), max(os.sched_getaffinity(0))
    settings = dict(id="tests.support.toy_envs:Reporting-v0", type=kind, num_envs=3, envs_per_worker=2)
    settings |= dict(worker_affinity=[[first], [last]], init_fn="tests.support.toy_envs:mark_process")
    with closing(make_env_manager(config("dqn", {"env": settings}))) as env:
        pids = env.get_attr("pid")
        assert pids[0] == pids[1] != pids[2]
        assert (env.get_attr("cpus"), env.get_attr("mark")) == ([{first}, {first}, {last}], ["set"] * 3)
    assert "MARK" not in os.environ


def test_by_default_there_is_a_worker_for_each_core_and_idle_ones_use_no_cpu():
    def cpu_ticks(pids):
        return [Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13] for pid in pids]

    with closing(ParallelEnvManager([Reporting] * 2, worker_affinity=lambda index: os.sched_getaffinity(0))) as env:
        pids = set(env.get_attr("pid"))
        assert len(pids) == min(2, len(os.sched_getaffinity(0)))
        env.step([0, 0])
        time.sleep(0.2)
        before = cpu_ticks(pids)
        time.sleep(0.5)
        assert cpu_ticks(pids) == before


def test_large_observations_and_results_cross_whole():
    class Large(Counter):
        def __init__(self):
            super().__init__(length=1)
            self.observation_space = gym.spaces.Box(0, 255, (600, 600), np.uint8)

        def observe(self):
            return np.full((600, 600), 10 * self.episode + self.t, np.uint8)

    with closing(ParallelEnvManager([Large] * 3)) as env:
        assert np.unique(env.step([0] * 3).obs).tolist() == [1]
        assert np.unique(env.ready_obs).tolist() == [10]


def test_what_cannot_work_is_explained():
    lock = threading.Lock()
    with pytest.raises(UsageError, match="can't be sent to a worker"):
        ParallelEnvManager([lambda: lock]).launch()
    with pytest.raises(EnvError, match=r"Env 0 failed in init_fn.*ZeroDivisionError"):
        ParallelEnvManager([Counter], init_fn=lambda: 1 / 0).launch()
    with pytest.raises(ConfigError, match="1 sets of CPUs for 2 workers"):
        ParallelEnvManager([Counter] * 2, envs_per_worker=1, worker_affinity=[[0]])
    with pytest.raises(ConfigError, match="some of the CPUs"):
        ParallelEnvManager([Counter], worker_affinity=[[99_999]])
    with pytest.raises(ConfigError, match=r"env\.kwargs.*gravty"):
        make_env_manager(config("dqn", {"env.type": "parallel", "env.kwargs.gravty": 1})).launch()
