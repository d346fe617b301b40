"""mjlab as a `BatchedEnv`. It has not been run on the real simulator."""

from pipeline.data.trees import Tree
from pipeline.envs.batched.adapters.base import ManagerBasedSimulator, check_task
from pipeline.kernel.errors import ConfigError


class Mjlab(ManagerBasedSimulator):
    """A task of mjlab, with its own resets turned off. It has not been run on the real simulator.

    Args:
        num_envs: How many envs the scene has.
        task: An id in mjlab's registry.
        device: The simulator's.
        action_limit: Bounds each action to this, as SAC and TD3 need.
    """

    def __init__(self, num_envs: int, task: str, device: str = "cuda", action_limit: float | None = None) -> None:
        from mjlab.envs import ManagerBasedRlEnv
        from mjlab.tasks.registry import list_tasks, load_env_cfg

        super().__init__(num_envs, device)
        check_task(task, list_tasks(), "mjlab")
        cfg = load_env_cfg(task)
        if not hasattr(cfg, "auto_reset"):
            raise ConfigError(
                "env.id: this mjlab has no auto_reset option, so it loses final observations. Upgrade it."
            )
        cfg.scene.num_envs, cfg.auto_reset = num_envs, False
        self.configure(cfg)
        self.simulator = ManagerBasedRlEnv(cfg, device=str(self.device))
        self.take_spaces(action_limit)

    def reset_envs(self, env_ids: Tree) -> Tree:
        return self.simulator.reset(env_ids=env_ids)[0]
