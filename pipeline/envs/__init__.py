"""Env managers: many Gymnasium envs behind one batched `step`."""

from pipeline.envs.factory import make_env_manager
from pipeline.envs.manager import EnvManager, Timestep
from pipeline.envs.serial import SerialEnvManager

__all__ = ["EnvManager", "SerialEnvManager", "Timestep", "make_env_manager"]
