"""Stages that convert whole columns between the env's form and the model's."""

from pipeline.connectors.actions import ClipActions, RescaleActions, ShiftActions
from pipeline.connectors.agents import AgentToModuleMapping
from pipeline.connectors.episodes import (
    BatchItems,
    ColumnsFromEpisodes,
    ObservationsFromEpisodes,
    StartStates,
    TimeAxis,
)
from pipeline.connectors.mirror import AsWhenActing
from pipeline.connectors.normalization import NormalizeObservations, NormalizeRewards
from pipeline.connectors.observations import Flatten, Float32
from pipeline.connectors.packing import UnpackActions
from pipeline.connectors.pipelines import ConnectorPipeline
from pipeline.connectors.remembering import FrameStack, PreviousActionReward
from pipeline.connectors.routes import Connectors
from pipeline.connectors.stages import Connector
from pipeline.connectors.tensors import NumpyToTensor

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
