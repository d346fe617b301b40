"""Replay: a storage holds rows, a writer picks their slots, a sampler picks anchors, a unit expands them."""

from pipeline.replay.buffer import ReplayBuffer

__all__ = ["ReplayBuffer"]
