"""Plays a run's policy on the env that it was trained on."""

import os
from contextlib import closing
from pathlib import Path

import gymnasium as gym
import torch

from pipeline.config.loading import run_for_its_effects
from pipeline.envs.factory import make_env_manager
from pipeline.kernel import startup
from pipeline.runs.directory import check_is_run
from pipeline.runs.json_files import read_json
from pipeline.runs.origin import Origin
from pipeline.system.imports import make_importable
from pipeline.system.seeding import derive_seed
from pipeline.system.threads import allowed_threads
from pipeline.trained.evaluation import evaluate
from pipeline.trained.loading import load_policy


def find_users_code(run_dir: str | os.PathLike[str]) -> None:
    """Make the folders that training used importable, and run the config file if only it can register the env."""
    origin = Origin.read(path := check_is_run(run_dir))
    config_file = Path(origin.config_file) if origin.config_file else None
    for folder in (os.getcwd(), config_file and config_file.parent, origin.working_dir):
        if folder:
            make_importable(folder)
    env_id = str(read_json(path / "config.json").get("env", {}).get("id", ":"))
    if config_file is not None and ":" not in env_id and env_id not in gym.registry:
        run_for_its_effects(config_file)


def first_env_seed(seed: int) -> int:
    return derive_seed(seed, "scoring")


def score_run(run_dir: str | os.PathLike[str], episodes: int, seed: int, *, best: bool = False) -> list[float]:
    """List the returns of this many greedy episodes with a run's newest or `best` checkpoint."""
    find_users_code(run_dir)
    policy = load_policy(run_dir, best=best).policy
    # `load_policy` leaves torch its thread for each core, and those would spin while other runs need the cores.
    torch.set_num_threads(allowed_threads(read_json(check_is_run(run_dir) / "config.json").get("threads") or 1))
    startup.end()
    policy.cfg.eval.episodes = episodes
    if policy.cfg.eval.num_envs is None and policy.cfg.env.type in ("serial", "vector"):
        policy.cfg.eval.num_envs = 10
    with closing(make_env_manager(policy.cfg, evaluation=True)) as env:
        return evaluate(policy, env, episodes, first_env_seed(seed))
