"""The floor of a workload: the rate if nothing cost time but bare env steps, and matrix products at BLAS's best."""

import time
from contextlib import closing
from itertools import pairwise

import gymnasium as gym
import numpy as np
from gymnasium.spaces import flatdim
from threadpoolctl import threadpool_limits

from benchmarks.sides import make_env
from benchmarks.workloads import Workload
from pipeline import load_config
from pipeline.envs import make_env_manager

# The Nature CNN's multiplications for one image: outputs times the inputs of each.
_NATURE = [20 * 20 * 32 * 256, 9 * 9 * 64 * 512, 7 * 7 * 64 * 576, 512 * 3136]


def rate(workload: Workload) -> float:
    """Env steps per CPU second."""
    env = make_env(workload, disable_env_checker=True)
    of_many = {"vector": _vector_step_seconds, "batched": _batched_step_seconds}.get(workload.env_type)
    stepping = of_many(workload) if of_many else _step_seconds(env)
    products = multiplications(workload, flatdim(env.observation_space), flatdim(env.action_space))
    return 1 / (stepping + products * _multiplication_seconds())


def multiplications(workload: Workload, inputs: int, actions: int) -> float:
    """For each env step."""

    def layers(first: int, last: int) -> list[int]:
        return [one * other for one, other in pairwise([first, *workload.hidden_sizes, last])]

    def trained(network: list[int]) -> int:
        return 3 * sum(network) - network[0]  # Forward, and back to the weights and to all inputs but the first.

    rows = workload.updates_per_step * workload.batch_size
    if workload.algorithm == "ppo":
        both = [[*_NATURE, 512 * (actions + 1)]] if workload.is_atari else [layers(inputs, actions), layers(inputs, 1)]
        return sum(sum(network) + rows * trained(network) for network in both)
    if workload.algorithm == "dqn":
        network = layers(inputs, actions)
        return sum(network) + rows * (sum(network) + trained(network))
    actor, critic = layers(inputs, 2 * actions), layers(inputs + actions, 1)
    # Each critic also runs as a target, and forward and back for the actor.
    return sum(actor) + rows * (sum(actor) + trained(actor) + 2 * (trained(critic) + 3 * sum(critic)))


def _step_seconds(env: gym.Env) -> float:
    env.reset(seed=0)
    actions = [env.action_space.sample() for _ in range(250)]
    began, steps = time.process_time(), 0
    while time.process_time() - began < 0.5:
        for action in actions:
            if any(env.step(action)[2:4]):
                env.reset()
        steps += len(actions)
    return (time.process_time() - began) / steps


def _vector_step_seconds(workload: Workload, steps: int = 3_000) -> float:
    envs = gym.make_vec(workload.env_id, workload.envs)
    envs.reset(seed=0)
    actions, began = [envs.action_space.sample() for _ in range(steps)], time.process_time()
    for action in actions:
        envs.step(action)
    return (time.process_time() - began) / (steps * workload.envs)


def _batched_step_seconds(workload: Workload) -> float:
    def opened(count: int) -> closing:
        settings = workload.config() | {"env.num_envs": count, "max_env_step": workload.steps}
        (manager := make_env_manager(load_config({}, settings))).launch()
        return closing(manager)

    with opened(1) as probe:  # A native rollout makes no Python call for a step, so share that call among many envs.
        count = 4_096 if probe.is_compiled else workload.envs
    with opened(count) as manager:
        space = gym.vector.utils.batch_space(manager.action_space, count)
        actions = [space.sample() for _ in range(25)]
        manager.env.advance(actions[0])
        began, steps = time.process_time(), 0
        while time.process_time() - began < 0.5:
            for action in actions:
                manager.env.advance(action)
            steps += len(actions) * count
        return (time.process_time() - began) / steps


def _multiplication_seconds(size: int = 1_024, repeats: int = 8) -> float:
    left, right, out = np.ones((3, size, size), np.float32)
    with threadpool_limits(1):
        began = time.process_time()
        for _ in range(repeats):
            np.matmul(left, right, out=out)
        return (time.process_time() - began) / (repeats * size**3)
