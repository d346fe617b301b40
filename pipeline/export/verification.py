"""Plays made-up episodes through the graph and through `load_policy(...).act`, and compares the actions."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from pipeline.connectors import NormalizeObservations
from pipeline.connectors.stages.normalization import Moments
from pipeline.data import trees
from pipeline.data.masks import MaskPlace, empty_choices, flat_mask
from pipeline.data.spaces import allocate, leaf_spaces, split_rows, write_row
from pipeline.data.trees import Columns, Tree
from pipeline.export.conversion import refusal
from pipeline.export.graph import Graph, NamedLeaves, first_line, named
from pipeline.export.source_policy import SourcePolicy
from pipeline.system.imports import import_extra

BATCH_SIZES = (1, 7, 24)
STEPS = 5
TOLERANCE = 1e-4
StepInputs = list[Columns]  # For each step, the inputs that are not carried, with a row for each episode.


def check_acts_alike(content: bytes, graph: Graph, episodes: StepInputs) -> None:
    onnxruntime = import_extra("onnxruntime", "onnx", "Exporting to ONNX")
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    expected = actions_of_policy(graph.source, episodes)
    try:
        session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
        got = actions_of_graph(lambda inputs: session.run(graph.output_names, inputs), graph, episodes)
    except Exception as error:  # ONNX Runtime's have no common base.
        raise refusal(graph, f"ONNX Runtime can't run the graph ({first_line(error)})") from error
    for name, wanted in expected.items():
        if got[name].shape != wanted.shape:
            raise refusal(graph, f"the graph's {name} has the shape {got[name].shape[2:]}, not {wanted.shape[2:]}")
        is_real = wanted.dtype.kind == "f"
        tolerance = max(TOLERANCE, float(np.finfo(wanted.dtype).eps)) if is_real else 0
        is_off = ~np.isclose(got[name], wanted, rtol=tolerance, atol=tolerance)
        wrong = is_off.reshape(*wanted.shape[:2], -1).any(axis=(0, 2)).sum()
        # Rounding may tip a choice between two actions that are all but tied.
        if wrong > (0 if is_real else 1):
            gap = np.abs(got[name].astype(float) - wanted).max()
            problem = f"in {wrong} of {wanted.shape[1]} sampled episodes, the graph's {name} is off by up to {gap:.2g}"
            raise refusal(graph, problem)


def actions_of_policy(source: SourcePolicy, episodes: StepInputs) -> NamedLeaves:
    """Play the episodes through the policy, and return each part of the action as [steps, episodes, ...]."""
    space, count = source.policy.action_space, sum(BATCH_SIZES)
    actions = [allocate(space, count) for _ in episodes]
    observations = [split_rows(source.observation_space, step["obs"]) for step in episodes]
    for row in range(count):
        source.trained.reset()
        for step, obs, taken in zip(episodes, observations, actions, strict=True):
            given = {"mask": step["action_mask"][row]} if source.takes_mask else {}
            given |= {"reward": step["reward"][row]} if source.takes_reward else {}
            write_row(space, taken, row, source.trained.act(obs[row], agent=source.agent, **given))
    return _stacked([named("action", taken) for taken in actions])


def actions_of_graph(
    run: Callable[[NamedLeaves], Sequence[np.ndarray]], graph: Graph, episodes: StepInputs
) -> NamedLeaves:
    """Play the episodes through the graph in batches of each size, and return what `actions_of_policy` does."""
    batches = []
    for rows in np.split(np.arange(sum(BATCH_SIZES)), np.cumsum(BATCH_SIZES)[:-1]):
        carried, actions = named("", graph.initial(len(rows))), []
        for step in episodes:
            outputs = dict(zip(graph.output_names, run(named("", trees.take(step, rows)) | carried), strict=True))
            carried = {name: outputs[f"next_{name}"] for name in carried}
            actions.append(outputs)
        batches.append(_stacked(actions))
    return {name: np.concatenate([batch[name] for batch in batches], axis=1) for name in graph.action_names}


def sampled_episodes(source: SourcePolicy) -> StepInputs:
    rng, rows, episodes = np.random.default_rng(0), sum(BATCH_SIZES), []
    for _ in range(STEPS):
        step = {"obs": _observations(source, rows, rng)}
        if source.takes_mask:
            mask = rng.random((rows, sum(source.choices))) < 0.6
            step["action_mask"] = mask | empty_choices(mask, source.choices).repeat(source.choices, axis=1)
        if source.takes_reward:
            step["reward"] = rng.standard_normal(rows, np.float32)
        episodes.append(step)
    return episodes


def _observations(source: SourcePolicy, rows: int, rng: np.random.Generator) -> Tree:
    policy, obs = source.policy, allocate(source.observation_space, rows)
    stages = [each for each in policy.connectors.env_to_model.active_stages if isinstance(each, NormalizeObservations)]
    moments = stages[0].moments if stages else {}
    if (wrapper := source.normalization) is not None:
        moments = {"": Moments(wrapper.mean.shape)}
        moments[""].mean, moments[""].variance = wrapper.mean, wrapper.std**2
    for (path, leaf), space in zip(trees.leaves(obs), leaf_spaces(source.observation_space), strict=True):
        leaf[...] = _sampled(space, leaf.shape, moments.get(path), rng)
    place = MaskPlace(policy.cfg.policy.get("action_mask"), source.observation_space, policy.action_space)
    if policy.masks.is_in_obs and place.paths:
        parts = [leaf for _, leaf in trees.leaves(place.read(obs))]
        for leaf in parts:
            leaf[...] = rng.random(leaf.shape) < 0.6
        is_empty = empty_choices(flat_mask(policy.action_space, place.read(obs), rows), source.choices).any(axis=1)
        for leaf in parts:
            leaf[is_empty] = 1
    return obs


def _sampled(space: Any, shape: tuple[int, ...], moments: Moments | None, rng: np.random.Generator) -> Any:
    if isinstance(space, spaces.MultiBinary):
        return rng.integers(2, size=shape)
    if not isinstance(space, spaces.Box):
        return space.start + rng.integers(space.n if isinstance(space, spaces.Discrete) else space.nvec, size=shape)
    low, high, values = space.low.astype(float), space.high.astype(float), rng.standard_normal(shape)
    if moments is not None and moments.mean.shape == space.shape:  # Elsewhere, normalisation would clip them all.
        values = moments.mean + values * np.sqrt(moments.variance)
    else:
        # Far out, float32 itself is too coarse for the tolerance.
        is_narrow = high / 2 - low / 2 < 1e3
        within = rng.uniform(np.where(is_narrow, low, 0), np.where(is_narrow, high, 0), shape)
        values = np.where(is_narrow, within, values)
    return (values if space.dtype.kind == "f" else values.round()).clip(low, high)


def _stacked(steps: Sequence[NamedLeaves]) -> NamedLeaves:
    return {name: np.stack([step[name] for step in steps]) for name in steps[0]}
