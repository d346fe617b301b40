"""The classic control tasks, with the constants, spaces and random draws of Gymnasium's envs of the same ids."""

import math
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete

Reset = tuple[np.ndarray, dict[str, Any]]
Step = tuple[np.ndarray, float, bool, bool, dict[str, Any]]


def _symmetric(*limits: float) -> Box:
    return Box(-np.array(limits, np.float32), np.array(limits, np.float32))


def _clipped(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)


def _wrapped(angle: float) -> float:
    return (angle + math.pi) % (2 * math.pi) - math.pi


class CartPole(gym.Env[np.ndarray, Any]):
    """Balance a pole on a cart (Barto, Sutton and Anderson, 1983), without friction and by Euler steps."""

    def __init__(self, sutton_barto_reward: bool = False) -> None:
        self.gravity, self.cart_mass, self.pole_mass, self.half_length = 9.8, 1.0, 0.1, 0.5
        self.push, self.dt, self.most_x, self.most_angle = 10.0, 0.02, 2.4, math.radians(12)
        self.step_reward, self.last_reward = (0.0, -1.0) if sutton_barto_reward else (1.0, 1.0)
        self.observation_space = _symmetric(2 * self.most_x, math.inf, 2 * self.most_angle, math.inf)
        self.action_space = Discrete(2)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Reset:
        super().reset(seed=seed)
        self.state = self.np_random.uniform(-0.05, 0.05, 4)
        return self.state.astype(np.float32), {}

    def step(self, action: int) -> Step:
        x, speed, angle, spin = self.state
        mass, moment = self.cart_mass + self.pole_mass, self.pole_mass * self.half_length
        sin, cos = math.sin(angle), math.cos(angle)
        thrust = ((self.push if action == 1 else -self.push) + moment * spin**2 * sin) / mass
        turning = (self.gravity * sin - cos * thrust) / (self.half_length * (4 / 3 - self.pole_mass * cos**2 / mass))
        acceleration = thrust - moment * turning * cos / mass
        self.state[0], self.state[1] = x + self.dt * speed, speed + self.dt * acceleration
        self.state[2], self.state[3] = angle + self.dt * spin, spin + self.dt * turning
        has_fallen = bool(abs(self.state[0]) > self.most_x or abs(self.state[2]) > self.most_angle)
        reward = self.last_reward if has_fallen else self.step_reward
        return self.state.astype(np.float32), reward, has_fallen, False, {}


class Pendulum(gym.Env[np.ndarray, np.ndarray]):
    """Swing up a rod of unit mass and length with a weak motor. The angle is 0 at the top."""

    def __init__(self, g: float = 10.0) -> None:
        self.g, self.dt, self.most_spin, self.most_torque = float(g), 0.05, 8.0, 2.0
        self.observation_space, self.action_space = _symmetric(1, 1, self.most_spin), _symmetric(self.most_torque)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Reset:
        super().reset(seed=seed)
        self.angle, self.spin = self.np_random.uniform(-math.pi, math.pi), self.np_random.uniform(-1.0, 1.0)
        return self._observe(), {}

    def step(self, action: np.ndarray) -> Step:
        torque = _clipped(float(action[0]), -self.most_torque, self.most_torque)
        cost = _wrapped(self.angle) ** 2 + 0.1 * self.spin**2 + 0.001 * torque**2
        turning = 1.5 * self.g * math.sin(self.angle) + 3 * torque
        self.spin = _clipped(self.spin + self.dt * turning, -self.most_spin, self.most_spin)
        self.angle += self.dt * self.spin
        return self._observe(), -cost, False, False, {}

    def _observe(self) -> np.ndarray:
        return np.array((math.cos(self.angle), math.sin(self.angle), self.spin), np.float32)


class Acrobot(gym.Env[np.ndarray, Any]):
    """Swing two unit links above a line with a motor at the elbow (Sutton and Barto, 1998), by Runge-Kutta steps."""

    def __init__(self) -> None:
        self.g, self.dt, self.most_spins = 9.8, 0.2, np.array([4 * math.pi, 9 * math.pi])
        self.observation_space, self.action_space = _symmetric(1, 1, 1, 1, *self.most_spins), Discrete(3)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Reset:
        super().reset(seed=seed)
        self.state = self.np_random.uniform(-0.1, 0.1, 4).astype(np.float32).astype(np.float64)
        return self._observe(), {}

    def step(self, action: int) -> Step:
        torque, now = action - 1.0, (self.state[0], self.state[1], self.state[2], self.state[3])
        first = self._rates(now, now, 0.0, torque)
        second = self._rates(now, first, self.dt / 2, torque)
        third = self._rates(now, second, self.dt / 2, torque)
        fourth = self._rates(now, third, self.dt, torque)
        for at in range(4):
            value = now[at] + self.dt / 6 * (first[at] + 2 * second[at] + 2 * third[at] + fourth[at])
            self.state[at] = (
                _wrapped(value) if at < 2 else _clipped(value, -self.most_spins[at - 2], self.most_spins[at - 2])
            )
        is_up = bool(-math.cos(self.state[0]) - math.cos(self.state[0] + self.state[1]) > 1)
        return self._observe(), 0.0 if is_up else -1.0, is_up, False, {}

    def _rates(
        self, state: tuple[float, ...], rates: tuple[float, ...], time: float, torque: float
    ) -> tuple[float, ...]:
        """Return the derivative at `state + time * rates`. Each link's mass is 1 at its middle, and its inertia 1."""
        shoulder, elbow = state[0] + time * rates[0], state[1] + time * rates[1]
        upper_spin, lower_spin = state[2] + time * rates[2], state[3] + time * rates[3]
        sin, cos = math.sin(elbow), math.cos(elbow)
        upper_inertia, coupling = 3.5 + cos, 1.25 + 0.5 * cos
        lower_load = 0.5 * self.g * math.sin(shoulder + elbow)
        upper_load = 1.5 * self.g * math.sin(shoulder) + lower_load - (0.5 * lower_spin + upper_spin) * lower_spin * sin
        drive = torque + coupling / upper_inertia * upper_load - 0.5 * upper_spin**2 * sin - lower_load
        lower_turning = drive / (1.25 - coupling**2 / upper_inertia)
        return upper_spin, lower_spin, -(coupling * lower_turning + upper_load) / upper_inertia, lower_turning

    def _observe(self) -> np.ndarray:
        shoulder, elbow, upper_spin, lower_spin = self.state
        turns = math.cos(shoulder), math.sin(shoulder), math.cos(elbow), math.sin(elbow)
        return np.array((*turns, upper_spin, lower_spin), np.float32)


class _Car(gym.Env[np.ndarray, Any]):
    """A car in a valley of the shape sin(3x), whose motor is too weak to climb it (Moore, 1990)."""

    def __init__(self, goal_position: float, goal_velocity: float) -> None:
        self.goal_position, self.goal_velocity = goal_position, float(goal_velocity)
        self.observation_space = Box(np.float32([-1.2, -0.07]), np.float32([0.6, 0.07]))  # type: ignore[arg-type]

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Reset:
        super().reset(seed=seed)
        self.position, self.velocity = self.np_random.uniform(-0.6, -0.4), 0.0
        return np.array((self.position, self.velocity), np.float32), {}

    def _drive(self, push: float) -> tuple[np.ndarray, bool]:
        self.velocity = _clipped(self.velocity + (push - 0.0025 * math.cos(3 * self.position)), -0.07, 0.07)
        self.position = _clipped(self.position + self.velocity, -1.2, 0.6)
        if self.position == -1.2:
            self.velocity = max(self.velocity, 0.0)
        has_arrived = self.position >= self.goal_position and self.velocity >= self.goal_velocity
        return np.array((self.position, self.velocity), np.float32), bool(has_arrived)


class MountainCar(_Car):
    """Push left, not at all or right, at a cost of 1 a step."""

    def __init__(self, goal_velocity: float = 0) -> None:
        super().__init__(0.5, goal_velocity)
        self.action_space = Discrete(3)

    def step(self, action: int) -> Step:
        obs, has_arrived = self._drive(0.001 * (action - 1))
        return obs, -1.0, has_arrived, False, {}


class ContinuousMountainCar(_Car):
    """Push with any force, at a cost of a tenth of its square. Arriving pays 100."""

    def __init__(self, goal_velocity: float = 0) -> None:
        super().__init__(0.45, goal_velocity)
        self.action_space = _symmetric(1)

    def step(self, action: np.ndarray) -> Step:
        obs, has_arrived = self._drive(0.0015 * _clipped(float(action[0]), -1.0, 1.0))
        return obs, 100.0 * has_arrived - 0.1 * float(action[0]) ** 2, has_arrived, False, {}
