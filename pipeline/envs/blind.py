"""CartPole made partially observable, so that the shipped recurrent configs need their RNN."""

import gymnasium as gym

from pipeline.envs.wrappers import AnyEnv


def positions_only(env: AnyEnv) -> AnyEnv:
    """Hide CartPole's two velocities."""
    space = env.observation_space
    assert isinstance(space, gym.spaces.Box)
    positions = gym.spaces.Box(space.low[::2], space.high[::2])
    return gym.wrappers.TransformObservation(env, lambda obs: obs[::2], positions)
