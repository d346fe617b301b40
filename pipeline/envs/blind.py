"""A task that takes memory, for the shipped recurrent configs."""

import gymnasium as gym

from pipeline.envs.wrappers import AnyEnv


def positions_only(env: AnyEnv) -> AnyEnv:
    """CartPole without its two velocities."""
    space = env.observation_space
    assert isinstance(space, gym.spaces.Box)
    positions = gym.spaces.Box(space.low[::2], space.high[::2])
    return gym.wrappers.TransformObservation(env, lambda obs: obs[::2], positions)
