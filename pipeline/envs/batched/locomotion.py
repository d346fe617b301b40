"""Gymnasium's planar MuJoCo tasks, version 5, with the same arguments and the same episodes from the same seeds."""

import math

import numpy as np

from pipeline.envs.batched.mujoco_task import MujocoTask

Range = tuple[float, float]


class _Runner(MujocoTask):
    """Is paid for its speed along x, less a cost of its controls."""

    most_speed = math.inf  # Of the joints, as they are observed.

    def __init__(
        self,
        num_envs: int,
        xml_file: str,
        frame_skip: int,
        threads: int,
        weights: tuple[float, float],
        noise: float,
        hides_x: bool,
    ) -> None:
        super().__init__(num_envs, xml_file, frame_skip, threads)
        (self.forward_weight, self.control_weight), self.noise, self._first = weights, noise, int(hides_x)
        self._qpos, self._qvel, self._x_before = self.sim.qpos, self.sim.qvel, np.zeros(num_envs)

    def start(self, env_ids: np.ndarray) -> None:
        for env_id in env_ids:
            generator = self.random[env_id]
            self._qpos[env_id] += generator.uniform(-self.noise, self.noise, self.model.nq)
            self._qvel[env_id] = self._first_speeds(generator)

    def control(self, action: np.ndarray) -> None:
        super().control(action)
        self._x_before[:] = self._qpos[:, 0]

    def observe(self) -> np.ndarray:
        speeds = self._qvel if self.most_speed == math.inf else self._qvel.clip(-self.most_speed, self.most_speed)
        return np.concatenate([self._qpos[:, self._first :], speeds], axis=1)

    def reward(self, action: np.ndarray) -> np.ndarray:
        gain = self.forward_weight * ((self._qpos[:, 0] - self._x_before) / self.dt) + self._bonus()
        return np.asarray(gain - self.control_weight * np.square(action).sum(axis=1))

    def _first_speeds(self, generator: np.random.Generator) -> np.ndarray:
        return np.asarray(generator.uniform(-self.noise, self.noise, self.model.nv))

    def _bonus(self) -> np.ndarray | float:
        return 0.0


class HalfCheetah(_Runner):
    def __init__(
        self,
        num_envs: int,
        xml_file: str = "half_cheetah.xml",
        frame_skip: int = 5,
        forward_reward_weight: float = 1.0,
        ctrl_cost_weight: float = 0.1,
        reset_noise_scale: float = 0.1,
        exclude_current_positions_from_observation: bool = True,
        threads: int = 1,
    ) -> None:
        weights, hides_x = (forward_reward_weight, ctrl_cost_weight), exclude_current_positions_from_observation
        super().__init__(num_envs, xml_file, frame_skip, threads, weights, reset_noise_scale, hides_x)

    def _first_speeds(self, generator: np.random.Generator) -> np.ndarray:
        return np.asarray(self.noise * generator.standard_normal(self.model.nv))


class Walker2d(_Runner):
    """Is also paid for each step in which its height and its angle are healthy, and ends when they are not."""

    most_speed = 10.0

    def __init__(
        self,
        num_envs: int,
        xml_file: str = "walker2d_v5.xml",
        frame_skip: int = 4,
        forward_reward_weight: float = 1.0,
        ctrl_cost_weight: float = 1e-3,
        healthy_reward: float = 1.0,
        terminate_when_unhealthy: bool = True,
        healthy_z_range: Range = (0.8, 2.0),
        healthy_angle_range: Range = (-1.0, 1.0),
        reset_noise_scale: float = 5e-3,
        exclude_current_positions_from_observation: bool = True,
        threads: int = 1,
    ) -> None:
        weights, hides_x = (forward_reward_weight, ctrl_cost_weight), exclude_current_positions_from_observation
        super().__init__(num_envs, xml_file, frame_skip, threads, weights, reset_noise_scale, hides_x)
        self.healthy_reward, self._terminates = healthy_reward, terminate_when_unhealthy
        self._lowest, self._highest = np.array([healthy_z_range, healthy_angle_range]).T

    def terminated(self) -> np.ndarray:
        return np.asarray(~self._is_healthy() & self._terminates)

    def _bonus(self) -> np.ndarray:
        return np.asarray(self._is_healthy() * self.healthy_reward)

    def _is_healthy(self) -> np.ndarray:
        pose = self._qpos[:, 1:3]
        return np.asarray(((self._lowest < pose) & (pose < self._highest)).all(axis=1))


class Hopper(Walker2d):
    def __init__(
        self,
        num_envs: int,
        xml_file: str = "hopper.xml",
        healthy_state_range: Range = (-100.0, 100.0),
        healthy_z_range: Range = (0.7, math.inf),
        healthy_angle_range: Range = (-0.2, 0.2),
        **others: float,
    ) -> None:
        ranges = {"healthy_z_range": healthy_z_range, "healthy_angle_range": healthy_angle_range}
        super().__init__(num_envs, xml_file, **ranges, **others)  # type: ignore[arg-type]
        self._state_range = tuple(healthy_state_range)

    def _is_healthy(self) -> np.ndarray:
        state, (low, high) = np.concatenate([self._qpos[:, 2:], self._qvel], axis=1), self._state_range
        return np.asarray(super()._is_healthy() & ((low < state) & (state < high)).all(axis=1))
