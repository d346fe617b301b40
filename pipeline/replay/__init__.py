"""Replay: a storage holds rows, a writer picks their slots, a sampler picks anchors, a unit expands them."""

from pipeline.replay.buffer import ReplayBuffer
from pipeline.replay.delivery import mark_slice_ends
from pipeline.replay.ensemble import ReplayEnsemble
from pipeline.replay.episodes import Episodes
from pipeline.replay.lists import LazyStackStorage, ListStorage
from pipeline.replay.prioritized import PrioritizedSampler
from pipeline.replay.samplers import ConsumingSampler, SamplerWithoutReplacement, UniformSampler
from pipeline.replay.slices import (
    PrioritizedSliceSampler,
    SliceSampler,
    SliceSamplerWithoutReplacement,
    StreamingSliceSampler,
)
from pipeline.replay.storages import ArrayStorage, MemmapStorage
from pipeline.replay.tensors import DeviceStorage, TensorStorage
from pipeline.replay.units import NStep, Sequence, Transition
from pipeline.replay.writers import ImmutableWriter, MaxValueWriter, RoundRobinWriter

__all__ = [
    "ArrayStorage",
    "ConsumingSampler",
    "DeviceStorage",
    "Episodes",
    "ImmutableWriter",
    "LazyStackStorage",
    "ListStorage",
    "MaxValueWriter",
    "MemmapStorage",
    "NStep",
    "PrioritizedSampler",
    "PrioritizedSliceSampler",
    "ReplayBuffer",
    "ReplayEnsemble",
    "RoundRobinWriter",
    "SamplerWithoutReplacement",
    "Sequence",
    "SliceSampler",
    "SliceSamplerWithoutReplacement",
    "StreamingSliceSampler",
    "TensorStorage",
    "Transition",
    "UniformSampler",
    "mark_slice_ends",
]
