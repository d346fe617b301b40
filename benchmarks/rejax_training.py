"""PPO and DQN in Rejax, on gymnax's CartPole. This runs in Rejax's own venv, which has no rlpipe."""

from collections.abc import Iterator
from typing import Any

import jax
import rejax
from gymnax.environments import CartPole

from benchmarks.workloads import Workload


class FiveValueCartPole(CartPole):
    """gymnax's `step` returns `terminated` and `truncated`, where Rejax unpacks one flag."""

    def step(self, *arguments: Any) -> tuple[Any, ...]:
        obs, state, reward, terminated, truncated, info = super().step(*arguments)
        return obs, state, reward, terminated | truncated, info


def _algorithm(workload: Workload) -> Any:
    common = dict(env=FiveValueCartPole(), total_timesteps=workload.warm_up + workload.steps)
    if workload.algorithm == "ppo":
        return rejax.PPO.create(
            agent_kwargs=dict(hidden_layer_sizes=workload.hidden_sizes, activation="tanh"),
            num_envs=workload.envs,
            num_steps=workload.collect // workload.envs,
            num_epochs=workload.epochs,
            num_minibatches=workload.collect // workload.batch_size,
            max_grad_norm=0.5,
            **common,
        )
    return rejax.DQN.create(
        agent_kwargs=dict(activation="relu"),  # Its layers are always 64-64.
        num_envs=workload.collect,  # It updates after each step of its envs, so it needs more of them than we have.
        batch_size=workload.batch_size,
        buffer_size=workload.overrides["replay.size"],
        fill_buffer=workload.random_steps,
        learning_rate=1e-3,
        target_update_freq=400,
        polyak=0.0,
        ddqn=False,
        **common,
    )


def iterations(workload: Workload, seed: int) -> Iterator[tuple[int, int]]:
    """Yield Rejax's own counts of env steps and updates, after the warm-up and after all the rest in one call."""
    algorithm = _algorithm(workload)

    @jax.jit
    def train(state: Any, count: int) -> Any:  # The loop of Rejax's `train`, without its evaluations.
        return jax.lax.fori_loop(0, count, lambda _, each: algorithm.train_iteration(each), state)

    state = train(algorithm.init_state(jax.random.PRNGKey(seed)), 0)
    compiled = train.lower(state, 0).compile()  # It raises where `train` would compile again, on the clock.
    for steps in (workload.warm_up, workload.steps):
        state = jax.block_until_ready(compiled(state, steps // workload.collect))
        yield int(state.global_step), int((state.actor_ts if workload.algorithm == "ppo" else state.q_ts).step)
