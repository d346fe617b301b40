"""All of acting as one torch module over named tensors, in a form that can be traced."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import is_concrete_int

from pipeline.config.algorithms import BUILT_IN
from pipeline.connectors import Connector, NormalizeObservations
from pipeline.connectors.stages.past_steps import HistoryStage
from pipeline.data import trees
from pipeline.data.array_ops import cast
from pipeline.data.batch import Batch
from pipeline.data.spaces import allocate, example_rows
from pipeline.data.trees import Tree
from pipeline.export import greedy, history
from pipeline.export.source_policy import SourcePolicy
from pipeline.kernel.errors import UsageError

NamedLeaves = dict[str, Any]  # Arrays or tensors, by their names in the graph.


def named(name: str, tree: Tree) -> NamedLeaves:
    """Name the tree's leaves `name` or `name.<path>`."""
    return dict(trees.leaves(tree, name))


def first_line(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')[:200]}"


class Graph(nn.Module):
    """Takes the leaves of `example`, and gives those of the action and then `next_<name>` for each of `carried`."""

    def __init__(self, source: SourcePolicy) -> None:
        super().__init__()
        self.source, self.model = source, source.policy.model
        self._layout = self._inputs(1)
        self.input_names = list(self.example(1))
        if len(self.input_names) != len(list(trees.leaves(self._layout))):
            raise UsageError("Two parts of the observation have the same dotted path. Rename the key that has a dot.")
        self.carried = list(named("", self.initial(1)))
        self._actions = named("action", allocate(source.policy.action_space, 0))
        self.action_names = list(self._actions)
        self.output_names = [*self.action_names, *(f"next_{name}" for name in self.carried)]
        self.eval()

    def initial(self, rows: int) -> NamedLeaves:
        """Return the inputs that are carried from step to step, as they are at an episode's start."""
        policy = self.source.policy
        state = {"state": policy.initial_state(rows)} if policy.has_memory else {}
        return state | history.initial(policy, rows)

    def example(self, rows: int) -> NamedLeaves:
        return named("", self._inputs(rows))

    def suspects(self) -> list[str]:
        """Name the stages and the network that the user wrote, which a failed export points to."""
        policy = self.source.policy
        stages = (*policy.connectors.env_to_model.stages, *policy.connectors.model_to_env.stages)
        found = [f"the stage {each.name}" for each in stages if not vars(type(each)).get("kind")]
        settings = policy.cfg.policy
        is_own = policy.network_was_passed or settings.model.network or settings.model.encoder
        return found + ([self._network_name()] if is_own or settings.type not in BUILT_IN else [])

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        source, policy, rows = self.source, self.source.policy, tensors[0].shape[0]
        for each in tensors[1:]:
            torch._check(each.shape[0] == rows)
        leaves = dict(zip(self.input_names, tensors, strict=True))
        given = trees.map_with_paths(lambda path, _: leaves[path], self._layout)
        obs = given["obs"]
        if source.normalization is not None:
            mean, std = torch.from_numpy(source.normalization.mean), torch.from_numpy(source.normalization.std)
            obs = ((obs.to(torch.promote_types(obs.dtype, mean.dtype)) - mean) / std).float()
        carried: NamedLeaves = {}
        if source.number is not None:
            obs = {"agent": torch.full((rows,), source.number), "obs": obs}
        elif source.agent is None and type(obs) is dict:  # The parts that only the critic sees are no inputs.
            unused = {key: each for key, each in example_rows(policy.observation_space, 1).items() if key not in obs}
            obs |= trees.map_leaves(lambda leaf: torch.from_numpy(leaf).expand(rows, *leaf.shape[1:]), unused)

        history_stages = 0
        for stage in policy.connectors.at_collection:
            if isinstance(stage, HistoryStage):
                obs, past = history.advance(stage, str(history_stages), obs, given, policy.action_space)
                carried[f"history.{history_stages}"] = past
                history_stages += 1
            else:
                obs = _through([stage], "obs", obs, rows)
        mask = given["action_mask"] if source.takes_mask else greedy.mask_in(policy, obs, rows)
        obs = _through(policy.connectors.env_to_model.active_stages, "obs", obs, rows)

        with _blaming("T" + self._network_name()[1:], rows):
            inputs = Batch(obs) if type(obs) is dict else obs
            action, carried["state"] = greedy.best_action(policy, inputs, mask, given.get("state"))
        parts = named("action", _through(policy.connectors.model_to_env.active_stages, "action", action, rows))
        actions = [cast(parts[name], leaf.dtype) for name, leaf in self._actions.items()]

        carried = named("", carried | {"history.started": torch.ones(rows, dtype=torch.bool)})
        carried["history.action"] = actions[0].clone()
        return (*actions, *(carried[name] for name in self.carried))

    def _network_name(self) -> str:
        settings = self.source.policy.cfg.policy
        if settings.type not in BUILT_IN:
            return f"the greedy action of {settings.type}"
        return (
            f"the encoder {settings.model.encoder}"
            if settings.model.encoder
            else f"the network {type(self.model).__name__}"
        )

    def _inputs(self, rows: int) -> NamedLeaves:
        inputs = {"obs": example_rows(self.source.observation_space, rows)}
        if self.source.takes_mask:
            inputs["action_mask"] = np.ones((rows, sum(self.source.choices)), bool)
        if self.source.takes_reward:
            inputs["reward"] = np.zeros(rows, np.float32)
        return inputs | self.initial(rows)


def _through(stages: Sequence[Connector], column: str, value: Tree, rows: int) -> Tree:
    for stage in stages:
        with _blaming(f"The stage {stage.name}", rows):
            if isinstance(stage, NormalizeObservations):
                value = _promoted(value, stage)
            value = stage.apply({column: value})[column]
    return value


def _promoted(obs: Tree, stage: NormalizeObservations) -> Tree:
    """Cast the leaves to the types in which acting normalises them: NumPy picks wider ones than torch does."""

    def widened(leaf: Tensor) -> Any:
        return cast(leaf, np.promote_types(str(leaf.dtype).removeprefix("torch."), np.float32))

    return trees.map_with_paths(lambda path, leaf: widened(leaf) if path in stage.moments else leaf, obs)


@contextmanager
def _blaming(part: str, rows: int) -> Iterator[None]:
    """Refuse the export in the name of `part`, if the block fails or fixes the batch size."""
    was_free = not is_concrete_int(rows)
    try:
        yield
    except Exception as error:
        raise UsageError(
            f"{part} can't be exported ({first_line(error)}). Write it in torch operations on whole tensors: "
            "no NumPy, no .item(), and torch.where in place of an `if` on a tensor's values."
        ) from error
    if was_free and is_concrete_int(rows):
        raise UsageError(
            f"{part} can't be exported, because it fixes the batch size. Write x.shape[0] in place of len(x), "
            "where x is a tensor and not a whole Batch, and do not loop over rows."
        )
