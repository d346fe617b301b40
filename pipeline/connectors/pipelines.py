"""The three routes that data takes between envs, model and learner."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from pipeline.batch import Batch, to_arrays
from pipeline.trees import Tree

Stage = Callable[[Batch], Batch]


@dataclass
class ConnectorPipeline:
    """Stages in order. Each gets a batch whose columns it may replace, but not write into."""

    stages: list[Stage] = field(default_factory=list)

    def __call__(self, batch: Batch) -> Batch:
        if self.stages:
            batch = Batch(batch)
            for stage in self.stages:
                batch = stage(batch)
        return batch

    def column(self, name: str, value: Any) -> Any:
        """Send a single column through, and return it as a tensor or a tree of them."""
        return self(Batch({name: value}))[name]

    def array(self, name: str, value: Tree) -> Tree:
        """The same from arrays to arrays."""
        return to_arrays(self.column(name, value))


@dataclass
class MapColumns:
    """The stage that applies `function` to those of these columns that are present."""

    names: Sequence[str]
    function: Callable[[Any], Any]

    def __call__(self, batch: Batch) -> Batch:
        for name in self.names:
            if name in batch:
                batch[name] = self.function(batch[name])
        return batch


@dataclass
class Connectors:
    env_to_model: ConnectorPipeline = field(default_factory=ConnectorPipeline)
    model_to_env: ConnectorPipeline = field(default_factory=ConnectorPipeline)
    learner: ConnectorPipeline = field(default_factory=ConnectorPipeline)

    def map_observations(self, function: Callable[[Any], Any]) -> None:
        """Convert observations in the same way for acting and for learning."""
        self.env_to_model.stages.append(MapColumns(["obs"], function))
        self.learner.stages.append(MapColumns(["obs", "next_obs"], function))

    def map_actions(self, to_env: Callable[[Any], Any], to_model: Callable[[Any], Any]) -> None:
        """Convert the model's actions for the env, and stored ones back for the learner."""
        self.model_to_env.stages.append(MapColumns(["action"], to_env))
        self.learner.stages.append(MapColumns(["action"], to_model))
