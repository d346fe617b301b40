"""The health checks. Each returns its evidence and the fix, or None. docs/guides/debugging.md explains their limits."""

import math
from collections.abc import Callable, Iterable, Mapping
from statistics import fmean
from typing import NamedTuple

import numpy as np

from middleware.monitor.health.evidence import Look, RunHistory
from middleware.monitor.health.rows import Scale
from middleware.monitor.health.run_setup import RunSetup
from pipeline.config.schema.common import HealthCheck
from pipeline.data.schedules import make_schedule

LARGE = 500.0  # Above pixels' 255, and above the bonus of 100 with which many tasks end.
_SMALL_OBS, SMALL_REWARD, _SMALL_RETURN = 1e-3, 1e-4, 1e-2
_LOOKS_FOR_SMALL = 3  # One sample may miss the values that are larger.
_EARLY_LOOKS = 10
_ENTROPY_SHARE, _NATS_A_DIMENSION = 0.02, 3.0
_LARGE_KL = 1.0
_Q_MARGIN, _EDGE_SHARE = 10.0, 0.15
_AT_BOUND = 0.93  # TD3's noise leaves a stuck action at 0.96.

_NORMALIZE_OBSERVATIONS = "Add normalize_observations to policy.connectors.env_to_model, or scale them in the env."
_NORMALIZE_REWARDS = "Add normalize_rewards to policy.connectors.learner, or scale them in the env."
_SCALE_FIRST = "If observations or rewards are out of scale, mend that first."


def observation_scale(look: Look, history: RunHistory, setup: RunSetup) -> str | None:
    return observation_problem(look.obs, history.largest_obs if history.looks >= _LOOKS_FOR_SMALL else None, setup)


def observation_problem(scales: Mapping[str, Scale], largest_ever: float | None, setup: RunSetup) -> str | None:
    if large := [scale for path, scale in scales.items() if scale.rms > LARGE and not setup.is_rescaled(path)]:
        top = largest(large)
        return (
            f"The observations are far too large: {top.element} has a root mean square of {top.rms:.3g}, where "
            f"networks learn best from about 1. {_NORMALIZE_OBSERVATIONS}"
        )
    if largest_ever and largest_ever < _SMALL_OBS and not any(map(setup.is_rescaled, scales)):
        return (
            f"The observations are far too small: no element has a root mean square above {largest_ever:.3g}, where "
            f"networks learn best from about 1. {_NORMALIZE_OBSERVATIONS}"
        )
    return None


def reward_scale(look: Look, history: RunHistory, setup: RunSetup) -> str | None:
    if look.reward_scale is None or not look.rewards:
        return None
    if (rms := math.hypot(*look.rewards) / math.sqrt(len(look.rewards)) * look.reward_scale) > LARGE:
        return too_large_rewards(rms)
    reward, returns = history.largest_reward * look.reward_scale, [*history.first_returns, *history.last_returns]
    # The returns would show a rare reward that the samples have missed.
    if history.looks >= _LOOKS_FOR_SMALL and 0 < reward < SMALL_REWARD and returns:
        return too_small_rewards(reward) if max(map(abs, returns)) < _SMALL_RETURN else None
    return None


def entropy(look: Look, history: RunHistory, setup: RunSetup) -> str | None:
    # Entropy also falls when a task is being solved, and when a deterministic expert is cloned.
    if history.looks > _EARLY_LOOKS or not history.is_from_scratch or setup.setting("dataset") is not None:
        return None
    dimensions = sum(box.low.size for box in setup.action_boxes.values())
    for name, value in look.named("entropy"):
        first, target = (history.first_metrics or {}).get(name, value), setup.setting("policy.learn.target_entropy")
        expected = first if target is None else min(first, make_schedule(target)(history.env_step))
        limit = expected - _NATS_A_DIMENSION * dimensions if dimensions else expected * _ENTROPY_SHARE
        if value < limit and (dimensions or expected > 0) and not history.has_improved:
            keys = [f"policy.learn.{each}" for each in ("entropy_weight", "alpha")]
            raised = "".join(f", or raise {key}" for key in keys if setup.setting(key) is not None)
            return (
                f"The policy has stopped exploring: {name} fell from {first:.3g} to {value:.3g} nats, "
                f"{_without_progress(history)}. Lower {_lr(setup)}{raised}. {_SCALE_FIRST}"
            )
    return None


def kl(look: Look, history: RunHistory, setup: RunSetup) -> str | None:
    for name, value in look.named("approx_kl"):
        if value > _LARGE_KL:
            is_ppo = setup.setting("policy.learn.clip_ratio") is not None
            return (
                f"The updates move the policy far too much: {name} is {value:.3g}, where 0.01 to 0.05 is usual. "
                f"Lower {_lr(setup)}{' or policy.learn.epochs, or set policy.learn.target_kl=0.02' * is_ppo}."
            )
    return None


def q_divergence(look: Look, history: RunHistory, setup: RunSetup) -> str | None:
    if look.reward_scale is None or not history.reward_count:
        return None
    reward = history.largest_reward * look.reward_scale
    # A temperature that has itself diverged is no excuse.
    alpha = min(look.metrics.get("alpha", 0.0), max(setup.setting("policy.learn.alpha") or 0.0, 1.0))
    # At least 1, since the samples may have missed a sparse reward, and a new network's outputs are not 0.
    most = (max(reward, 1.0) + alpha * max(look.metrics.get("entropy", 0.0), 0.0)) * setup.horizon
    for name, value in look.named("q_value"):
        if abs(value) > _Q_MARGIN * most:
            keys = {"policy.learn.tau": "lower", "policy.learn.target_update_every": "raise"}
            slower = "".join(f", or {verb} {key}" for key, verb in keys.items() if setup.setting(key) is not None)
            return (
                f"The Q values diverge: {name} is {value:.3g}, but with rewards of up to {reward:.3g} in size, no "
                f"discounted return exceeds {most:.3g}. Lower {_lr(setup)}{slower}. {_SCALE_FIRST}"
            )
    return None


def q_range(look: Look, history: RunHistory, setup: RunSetup) -> str | None:
    low, high = setup.setting("policy.v_min"), setup.setting("policy.v_max")
    if low is None or high is None or look.reward_scale is None or not history.reward_count:
        return None
    # A solved task's Q values may rightly lie at the edge, so the rewards must also point beyond it.
    reward, margin = history.reward_sum / history.reward_count * look.reward_scale, _EDGE_SHARE * (high - low)
    for name, value in look.named("q_value"):
        for key, edge, sign, verb in (("policy.v_max", high, 1, "Raise"), ("policy.v_min", low, -1, "Lower")):
            if sign * (value - edge) > -margin and sign * (reward * setup.horizon - edge) > margin:
                return (
                    f"The Q values sit at the edge of their range, where all actions look alike: {name} is "
                    f"{value:.3g} and {key} is {edge:g}, but a mean reward of {reward:.3g} adds up to as much as "
                    f"{reward * setup.horizon:.3g}. {verb} {key} in a new run, or scale the rewards down."
                )
    return None


def stuck_actions(look: Look, history: RunHistory, setup: RunSetup) -> str | None:
    if look.actions is None or not history.is_from_scratch or setup.setting("dataset") is not None:
        return None
    # Many tasks are best solved at full force, so this is a failure only as long as the return stays where it was.
    if (size := float(np.abs(look.actions).mean())) < _AT_BOUND or history.env_episode < 10 or history.has_improved:
        return None
    return (
        f"The actions are stuck at their bounds: on average they lie {size:.0%} of the way there, "
        f"{_without_progress(history)}. Lower {_lr(setup)}. {_SCALE_FIRST}"
    )


def constant_reward(history: RunHistory, setup: RunSetup, is_last: bool) -> str | None:
    reward, steps = history.highest_reward, history.env_step - history.first_step
    if history.lowest_reward != reward or history.returns_vary or len(history.first_returns) < 3:
        return None
    # The return would show a rare reward that the samples have missed. And a trained policy may have solved the task.
    total = history.first_returns[0]
    if not math.isclose(total, reward * history.first_length, rel_tol=1e-4) or (reward and not history.is_from_scratch):
        return None
    # A cost for each step is the usual way to ask for a goal, and finding that takes a while, as in MountainCar.
    # So does hindsight replay, which meanwhile learns from rewards of its own.
    awaits_goal = reward < 0 or setup.setting("hindsight") is not None
    if steps < (100_000 if awaits_goal else 1_000 if is_last else 5_000):
        return None
    keys = ("policy.eps.fraction", "policy.learn.entropy_weight", "policy.noise", "policy.random_collect_size")
    explore = next((f" by raising {key}" for key in keys if setup.setting(key) is not None), "")
    return (
        f"The reward never varies, so there is nothing to learn from: in {steps:,} steps, every sampled reward was "
        f"{reward:g}, and every episode returned {total:g}. Check the env's reward. If it pays only at a goal that was "
        f"never reached, shape it, raise env.max_episode_steps, or explore more{explore}."
    )


def endless_episodes(history: RunHistory, setup: RunSetup, is_last: bool) -> str | None:
    # Episodes that have ended before may have grown long by good play. Atari's last up to 27,000 steps.
    limit = 30_000 if history.env_episode else 2_000 if is_last else 5_000
    if history.steps_per_env < limit or setup.has_time_limit:
        return None
    return (
        f"No episode has ended in the last {history.steps_per_env:,.0f} steps of each env, so no return is logged, and "
        "the first states are not seen again. Set env.max_episode_steps, or have the env return `terminated`."
    )


class LookCheck(NamedTuple):
    find: Callable[[Look, RunHistory, RunSetup], str | None]
    looks: int = 1  # At how many in a row it must find its failure.


LOOK_CHECKS: dict[HealthCheck, LookCheck] = {
    "obs_scale": LookCheck(observation_scale),
    "reward_scale": LookCheck(reward_scale),
    "kl": LookCheck(kl),
    "entropy": LookCheck(entropy, looks=2),
    "q_divergence": LookCheck(q_divergence),
    "q_range": LookCheck(q_range, looks=2),
    "stuck_actions": LookCheck(stuck_actions, looks=4),
}
# These need only the history, so they also run when the run ends.
RUN_CHECKS: dict[HealthCheck, Callable[[RunHistory, RunSetup, bool], str | None]] = {
    "constant_reward": constant_reward,
    "endless_episodes": endless_episodes,
}


def largest(scales: Iterable[Scale]) -> Scale:
    return max(scales, key=lambda each: each.rms)


def too_large_rewards(rms: float) -> str:
    return (
        f"The rewards are far too large: their root mean square is {rms:.3g}, where values are learned best from "
        f"about 1. {_NORMALIZE_REWARDS}"
    )


def too_small_rewards(size: float) -> str:
    return (
        f"The rewards are far too small: the largest was {size:.3g} in size, which the errors of a new network drown. "
        f"{_NORMALIZE_REWARDS}"
    )


def _lr(setup: RunSetup) -> str:
    rate = setup.setting("policy.learn.lr.start") or setup.setting("policy.learn.lr")
    return f"policy.learn.lr (it is {rate:g})" if isinstance(rate, float | int) else "policy.learn.lr"


def _without_progress(history: RunHistory) -> str:
    if not history.first_returns:
        return "before any episode has ended"
    return f"while the mean return went from {fmean(history.first_returns):.4g} to {fmean(history.last_returns):.4g}"
