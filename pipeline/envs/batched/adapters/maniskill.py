"""ManiSkill 3 as a `BatchedEnv`. It has not been run on the real simulator."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from pipeline.data.trees import Tree
from pipeline.envs.batched.adapters.base import Simulator, as_gymnasium, check_task
from pipeline.envs.batched.base import Outcome
from pipeline.envs.wrappers import to_numpy


class ManiSkill(Simulator):
    """A task of ManiSkill 3, without its vector wrapper. It has not been run on the real simulator.

    Args:
        num_envs: How many envs the scene has.
        task: The id under which the task is registered with Gymnasium.
        device: `"cuda"` or `"cuda:N"`; or `"cpu"`, on which ManiSkill has one env.
        ignore_terminations: Whether episodes go on to the time limit after a success or a failure.
        options: For the task's constructor, such as `obs_mode` and `control_mode`.
    """

    def __init__(
        self, num_envs: int, task: str, device: str = "cuda", ignore_terminations: bool = False, **options: Any
    ) -> None:
        import mani_skill.envs  # noqa: F401

        super().__init__(num_envs, device)
        check_task(task, gym.registry, "ManiSkill")
        self.simulator = gym.make(task, num_envs=num_envs, **{"sim_backend": f"physx_{device}", **options})
        self.observation_space = as_gymnasium(self.simulator.unwrapped.single_observation_space)
        self.action_space = as_gymnasium(self.simulator.unwrapped.single_action_space)
        self.max_episode_steps, self._ignores_terminations = gym.spec(task).max_episode_steps, ignore_terminations

    def restart(self, seeds: Sequence[int] | None) -> Tree:
        self.elapsed *= 0
        return super().restart(seeds)

    def step_simulator(self, action: Tree) -> Outcome:
        """Apply our own time limit in place of the simulator's, so that `env.max_episode_steps` can change it."""
        stepped = super().step_simulator(action)
        self.elapsed += 1
        terminated = stepped.terminated & (not self._ignores_terminations)
        return stepped._replace(terminated=terminated, truncated=self.elapsed >= (self.max_episode_steps or np.inf))

    def reset_envs(self, env_ids: Tree) -> Tree:
        self.elapsed.index_fill_(0, env_ids, 0)
        return self.simulator.reset(options={"env_idx": env_ids})[0]

    def render(self, env_id: int) -> np.ndarray:
        return np.asarray(to_numpy(self.simulator.unwrapped.render_rgb_array()[env_id]))
