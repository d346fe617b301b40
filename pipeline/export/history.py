"""The stages that keep a history, with that history as the graph's inputs and outputs. It starts as zeros."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from pipeline.connectors import FrameStack, PreviousActionReward
from pipeline.connectors.stages.past_steps import HistoryStage
from pipeline.data import trees
from pipeline.data.batch import to_arrays
from pipeline.data.spaces import Space, allocate, example_rows
from pipeline.data.trees import Columns, Tree
from pipeline.export.three_methods import ThreeMethodPolicy
from pipeline.kernel.errors import UsageError
from pipeline.policies.base import Policy


def initial(policy: Policy | ThreeMethodPolicy, rows: int) -> Columns:
    """Build the input `history`: each stage's past steps by its number, `started`, and the last `action` if needed."""
    histories: Columns = {}
    further: Columns = {"started": np.zeros(rows, bool)}
    obs = example_rows(policy.observation_space, rows)
    for stage in policy.connectors.at_collection:
        if not isinstance(stage, HistoryStage):
            obs = to_arrays(stage.apply({"obs": obs})["obs"])
            continue
        if type(stage) not in (FrameStack, PreviousActionReward):
            raise UsageError(
                f"The stage {stage.name} can't be exported: of those that remember, only FrameStack and "
                "PreviousActionReward can. Use these or policy.model.recurrent, or move it into an env wrapper."
            )
        past = obs = stage.first(obs)
        if isinstance(stage, PreviousActionReward):
            past = {name: part for name, part in obs.items() if name != "obs"}
            further |= {"action": allocate(policy.action_space, rows)} if stage.actions else {}
        histories[str(len(histories))] = trees.map_leaves(np.zeros_like, past)
    return {"history": histories | further} if histories else {}


def advance(stage: HistoryStage, number: str, obs: Tree, given: Columns, action_space: Space) -> tuple[Tree, Tree]:
    """Advance a history stage by one step, and return its output and its next history."""
    before, started = given["history"][number], given["history"]["started"]
    if isinstance(stage, FrameStack):
        stacks = dict(trees.leaves(before))
        stacked = trees.map_with_paths(lambda path, leaf: _pushed(stacks[path], leaf, started, leaf[:, None]), obs)
        return stacked, stacked
    newest = {"prev_reward": given.get("reward")}
    if "prev_action" in before:
        action = given["history"]["action"].reshape(started.shape[0], -1)
        if isinstance(action_space, spaces.Discrete):
            action = action.long() == torch.arange(int(action_space.n)) + int(action_space.start)
        newest["prev_action"] = action
    past = {name: _pushed(stack, newest[name], started, torch.zeros(())) for name, stack in before.items()}
    return {"obs": obs, **past}, past


def _pushed(stack: Tensor, newest: Any, started: Tensor, at_start: Tensor) -> Tensor:
    # ONNX Runtime's Where takes few types.
    is_supported = stack.dtype in (torch.uint8, torch.float32, torch.float64)
    dtype = stack.dtype if is_supported else torch.float32 if stack.is_floating_point() else torch.int64
    pushed = torch.cat([stack[:, 1:].to(dtype), newest[:, None].to(dtype)], dim=1)
    return torch.where(started.reshape(-1, *[1] * (stack.ndim - 1)), pushed, at_start.to(dtype)).to(stack.dtype)
