"""What every manager does to an env that it has built, whether from a config or by a script's factory."""

from typing import Any

import gymnasium as gym

from pipeline.envs.action_masks import with_masks_in_info
from pipeline.envs.layers import layers_of
from pipeline.envs.lives import with_lives_as_episodes
from pipeline.envs.scores import UnscaledReturn, UnscaledRewards
from pipeline.envs.statistics import scales_rewards


def prepared(env: Any) -> Any:
    """Add the wrappers that a single or a vector env calls for. Most need none, and none is added twice."""
    env = with_lives_as_episodes(env)
    scaling = next(filter(scales_rewards, layers_of(env)), None)
    if scaling is not None and not isinstance(scaling.env, UnscaledReturn | UnscaledRewards):
        scaling.env = (UnscaledRewards if isinstance(env, gym.vector.VectorEnv) else UnscaledReturn)(scaling.env)
    return with_masks_in_info(env)
