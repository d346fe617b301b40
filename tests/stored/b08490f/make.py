"""Made the runs beside it, with the code of the commit that this folder is named after. They are never made again.

For a later release, copy it and by_hand.py to a new folder, list the runs that are new, and run it at that commit.
"""

import copy
import json
import shutil
import subprocess
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np

from pipeline import load_policy

HERE = Path(__file__).resolve().parent
TINY = "max_env_step=96 policy.model.hidden_sizes=[8] policy.learn.lr=3e-3 checkpoint.keep=1 log.every=16 eval.every=0"
ON_POLICY = "env.num_envs=2 policy.collect.n_sample=32 policy.learn.batch_size=16 policy.learn.epochs=2"
OFF_POLICY = "replay.size=128 policy.random_collect_size=32 policy.collect.n_sample=8 policy.learn.batch_size=8"
RNN = "policy.model.memory_size=4 policy.model.max_seq_len=4"
TICTACTOE = "env.id=pettingzoo.classic:tictactoe_v3 self_play={every:32,pool_size:2} policy.model.hidden_sizes=[4]"
RUNS = {
    "recurrent_ppo": f"train cartpole_recurrent_ppo {ON_POLICY} {RNN} policy.model.recurrent=lstm eval.every=64",
    "recurrent_dqn": f"train cartpole_r2d2 {OFF_POLICY} {RNN} env.num_envs=2",
    "rainbow": f"train cartpole_rainbow {OFF_POLICY} policy.atoms=5 policy.learn.update_per_collect=2",
    "offline": "train pendulum_iql dataset=pendulum.npz policy.learn.batch_size=24",
    "team": f"train spread_mappo {ON_POLICY} policy.model.hidden_sizes=[4]",
    "self_play": f"train cartpole_ppo {ON_POLICY} {TICTACTOE}",
    "hindsight": f"train bitflip_her {OFF_POLICY} env.kwargs.bits=3 env.num_envs=2 hindsight.goals=1",
    "launched": f"launch cartpole_ppo {ON_POLICY} --collectors 2",
    "script": f"by_hand.py {OFF_POLICY}",
}
rng = np.random.default_rng(0)


def normal(*shape):
    return rng.normal(size=shape).round(2)


def bits(*shape):
    return rng.integers(2, size=shape)


def question(name, number):
    """Observations far more varied than an episode's, so that a tiny network gives varied actions."""
    if name == "team":
        return {"obs": {f"agent_{each}": 2 * normal(18) for each in range(3)}, "agent": f"agent_{number % 3}"}
    if name == "self_play":
        return {"obs": {"observation": bits(3, 3, 2), "action_mask": bits(9) | (np.arange(9) == number % 9)}}
    if name == "hindsight":
        return {"obs": {part: bits(3) for part in ("observation", "achieved_goal", "desired_goal")}}
    return {"obs": normal({"recurrent_ppo": 2, "recurrent_dqn": 2, "offline": 3, "script": 3}.get(name, 4))}


def answered(policy, step):
    agent = {"agent": step["agent"]} if "agent" in step else {}
    action = policy.act(step["obs"][step["agent"]] if agent else step["obs"], **agent)
    return step | {"action": action, "value": policy.value(step["obs"], **agent)}


def expected(name):
    """One episode, a line a step. Of 20 observations, each step takes the first that changes the action."""
    policy, last = load_policy(name), None
    for number in range(16):
        for _ in range(20):
            step = answered(trial := copy.deepcopy(policy), question(name, number))
            if step["action"] != last:
                break
        policy, last = trial, step["action"]
        yield json.dumps(step, default=lambda array: array.tolist()) + "\n"


with tempfile.TemporaryDirectory() as folder, chdir(folder):
    shutil.copy(HERE / "by_hand.py", ".")
    columns = {"observations": normal(65, 3), "actions": normal(65, 1).clip(-2, 2), "rewards": normal(65)}
    np.savez_compressed("pendulum.npz", **columns, terminals=np.arange(65) % 20 == 19)
    shutil.copy("pendulum.npz", HERE)
    for name, line in RUNS.items():
        words = line.split()
        start, own = (words[:1], words[1:]) if name == "script" else (["-m", "pipeline", *words[:2]], words[2:])
        subprocess.run([sys.executable, *start, *TINY.split(), f"run_dir={name}", *own], check=True)
        origin = Path(name, "origin.json")  # The only file with absolute paths.
        text = origin.read_text().replace(str(Path.cwd()), "project")
        origin.write_text(text.replace(str(HERE.parents[2]), "rlpipe"))
        shutil.copytree(name, HERE / name)
        (HERE / f"{name}.expected.jsonl").write_text("".join(expected(name)))
