"""The learner stage that converts stored data as it is converted for acting."""

from collections.abc import Sequence
from dataclasses import dataclass

from pipeline.connectors.base import ColumnStage, Connector, call_on_copy, has_inverse
from pipeline.connectors.stages.actions import ActionStage
from pipeline.connectors.stages.episodes import TimeAxis
from pipeline.connectors.stages.tensors import NumpyToTensor
from pipeline.data.trees import Columns


@dataclass(eq=False)
class AsWhenActing(ColumnStage):
    """Sends `obs` and `next_obs` through the env-to-model stages, and `action` back through the model-to-env ones."""

    kind = "as_when_acting"

    def follow(self, to_model: Sequence[Connector], to_env: Sequence[Connector]) -> None:
        # The learner has a time axis and tensors of its own.
        self._to_model = [stage for stage in to_model if not isinstance(stage, NumpyToTensor | TimeAxis)]
        self._from_env = [each for each in reversed(to_env) if isinstance(each, ActionStage) or has_inverse(each)]
        self.is_idle = not (self._to_model or self._from_env)

    def apply(self, columns: Columns) -> Columns:
        columns = dict(columns)
        for name in [name for name in ("obs", "next_obs") if name in columns]:
            for stage in self._to_model:
                columns[name] = stage.apply({"obs": columns[name]})["obs"]
        for reverse in self._from_env if "action" in columns else ():
            if isinstance(reverse, ActionStage):
                columns["action"] = reverse.revert(columns["action"])
            else:
                columns["action"] = call_on_copy(reverse.inverse, {"action": columns["action"]})["action"]
        return columns
