"""Env managers: many Gymnasium envs behind one batched `step`. docs/envs.md compares them."""

from pipeline.envs.asynchronous import AsyncEnvManager
from pipeline.envs.factory import make_env_manager
from pipeline.envs.faults import EnvError
from pipeline.envs.manager import EnvManager, Timestep
from pipeline.envs.parallel import ParallelEnvManager
from pipeline.envs.serial import SerialEnvManager
from pipeline.envs.vector import VectorEnvManager

__all__ = [
    "AsyncEnvManager",
    "EnvError",
    "EnvManager",
    "ParallelEnvManager",
    "SerialEnvManager",
    "Timestep",
    "VectorEnvManager",
    "make_env_manager",
]
