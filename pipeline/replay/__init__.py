"""Replay: a storage holds rows, a writer picks their slots, a sampler picks anchors, a unit expands them."""

from pipeline.replay.buffer import ReplayBuffer
from pipeline.replay.ensemble import ReplayEnsemble
from pipeline.replay.episodes import Episodes
from pipeline.replay.postprocessing import mark_slice_ends
from pipeline.replay.samplers.base import Draw, Sampler
from pipeline.replay.samplers.prioritized import PrioritizedSampler
from pipeline.replay.samplers.slices import (
    PrioritizedSliceSampler,
    SliceSampler,
    SliceSamplerWithoutReplacement,
    StreamingSliceSampler,
)
from pipeline.replay.samplers.uniform import ConsumingSampler, SamplerWithoutReplacement, UniformSampler
from pipeline.replay.storages.arrays import ArrayStorage, MemmapStorage
from pipeline.replay.storages.base import Storage
from pipeline.replay.storages.lists import LazyStackStorage, ListStorage
from pipeline.replay.storages.tensors import DeviceStorage, TensorStorage
from pipeline.replay.units import NStep, Sequence, Transition, Unit
from pipeline.replay.writers import ImmutableWriter, MaxValueWriter, RoundRobinWriter, UnorderedWriter, Writer

__all__ = [
    "ArrayStorage",
    "ConsumingSampler",
    "DeviceStorage",
    "Draw",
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
    "Sampler",
    "SamplerWithoutReplacement",
    "Sequence",
    "SliceSampler",
    "SliceSamplerWithoutReplacement",
    "Storage",
    "StreamingSliceSampler",
    "TensorStorage",
    "Transition",
    "UniformSampler",
    "Unit",
    "UnorderedWriter",
    "Writer",
    "mark_slice_ends",
]
