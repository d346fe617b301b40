"""Stages that convert whole columns between the env's form and the model's."""

from pipeline.connectors.base import Connector
from pipeline.connectors.pipelines import ConnectorPipeline
from pipeline.connectors.policy_pipelines import Connectors
from pipeline.connectors.stages.action_packing import UnpackActions
from pipeline.connectors.stages.actions import ClipActions, RescaleActions, ShiftActions
from pipeline.connectors.stages.as_when_acting import AsWhenActing
from pipeline.connectors.stages.episodes import (
    BatchItems,
    ColumnsFromEpisodes,
    ObservationsFromEpisodes,
    StartStates,
    TimeAxis,
)
from pipeline.connectors.stages.multi_agent import AgentToModuleMapping
from pipeline.connectors.stages.normalization import NormalizeObservations, NormalizeRewards
from pipeline.connectors.stages.observations import Flatten, Float32
from pipeline.connectors.stages.past_steps import FrameStack, PreviousActionReward
from pipeline.connectors.stages.tensors import NumpyToTensor

__all__ = [
    "AgentToModuleMapping",
    "AsWhenActing",
    "BatchItems",
    "ClipActions",
    "ColumnsFromEpisodes",
    "Connector",
    "ConnectorPipeline",
    "Connectors",
    "Flatten",
    "Float32",
    "FrameStack",
    "NormalizeObservations",
    "NormalizeRewards",
    "NumpyToTensor",
    "ObservationsFromEpisodes",
    "PreviousActionReward",
    "RescaleActions",
    "ShiftActions",
    "StartStates",
    "TimeAxis",
    "UnpackActions",
]
