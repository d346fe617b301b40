"""What sampling costs: against TorchRL and cpprb in interleaved pairs, and at a million rows against 100,000."""

import logging
import time
import warnings
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import click
import numpy as np
import torch

from pipeline import replay

ROWS, BATCH, CALLS = 1_000_000, 256, 1_000
ERRORS = np.random.default_rng(0).exponential(size=(CALLS, BATCH))
Call = Callable[[int], Any]


def transitions(rows: int) -> dict[str, np.ndarray]:
    """HalfCheetah's shapes, in episodes of 1,000 steps."""
    rng = np.random.default_rng(0)
    floats = {"obs": (17,), "next_obs": (17,), "action": (6,), "reward": ()}
    flags = {"terminated": np.zeros(rows, bool), "truncated": np.arange(rows) % 1000 == 999}
    return {name: rng.random((rows, *shape), np.float32) for name, shape in floats.items()} | flags


def ours(rows: int, **parts: Any) -> Call:
    columns = transitions(rows)
    buffer, names = replay.ReplayBuffer(rows, **parts), list(columns)
    buffer.extend(columns)

    def call(number: int) -> Any:
        sample = buffer.sample(BATCH)
        if buffer.is_prioritized:
            buffer.update_priorities(sample, ERRORS[number])
        return [sample[name] for name in names]  # A column becomes a tensor when it is read.

    return call


def torchrl(rows: int) -> Call:
    with warnings.catch_warnings(action="ignore"):
        from tensordict import TensorDict
        from torchrl.data import LazyTensorStorage, ReplayBuffer

    logging.getLogger("torchrl").setLevel(logging.WARNING)
    buffer = ReplayBuffer(storage=LazyTensorStorage(rows), batch_size=BATCH)
    buffer.extend(TensorDict({name: torch.from_numpy(each) for name, each in transitions(rows).items()}, [rows]))
    return lambda number: buffer.sample()


def cpprb(rows: int) -> Call:
    from cpprb import PrioritizedReplayBuffer

    columns = transitions(rows)
    layout = {name: {"shape": each.shape[1:] or 1, "dtype": each.dtype} for name, each in columns.items()}
    buffer = PrioritizedReplayBuffer(rows, layout, alpha=0.6)
    buffer.add(**columns)
    return lambda number: buffer.update_priorities(buffer.sample(BATCH, beta=0.4)["indexes"], ERRORS[number])


def microseconds(call: Call, calls: int) -> float:
    began = time.process_time()
    for number in range(calls):
        call(number)
    return (time.process_time() - began) / calls * 1e6


def interleaved(one: Call, other: Call, pairs: int, calls: int = CALLS) -> str:
    """Each one's median time, and the median and range of `other / one`, as table cells."""
    for call in (one, other):
        microseconds(call, calls)
    times = [(microseconds(one, calls), microseconds(other, calls)) for _ in range(pairs)]
    ratios = [second / first for first, second in times]
    medians = " | ".join(f"{median(side):.0f}" for side in zip(*times, strict=True))
    return f"{medians} | {median(ratios):.1f}x | {min(ratios):.1f}-{max(ratios):.1f}"


SCALED = {
    "uniform": {},
    "uniform, memmap": dict(storage=replay.MemmapStorage),
    "3-step": dict(unit=replay.NStep(3, 0.99)),
    "sequences of 8": dict(unit=replay.Sequence(8)),
    "without replacement": dict(sampler=replay.SamplerWithoutReplacement),
    "consuming": dict(sampler=replay.ConsumingSampler(1000)),
    "prioritized": dict(sampler=replay.PrioritizedSampler),
    "slices of 8": dict(sampler=replay.SliceSampler(8)),
    "slices without replacement": dict(sampler=replay.SliceSamplerWithoutReplacement(8)),
    "prioritized slices": dict(sampler=replay.PrioritizedSliceSampler(8)),
    "streaming slices": dict(sampler=replay.StreamingSliceSampler(8)),
}


@click.command()
@click.option("--pairs", type=click.IntRange(min=1), default=5, show_default=True)
def main(pairs: int) -> None:
    """CPU microseconds a batch of 256, on one thread. Run it on an idle machine."""
    torch.set_num_threads(1)
    click.echo("| workload | baseline | rlpipe | its time | ratio | range | target |\n|---|---|---|---|---|---|---|")
    prioritized = partial(ours, sampler=replay.PrioritizedSampler)
    for name, own, label, peer in (("uniform", ours, "TorchRL", torchrl), ("prioritized", prioritized, "cpprb", cpprb)):
        click.echo(f"| replay-{name} | {label} | {interleaved(own(ROWS), peer(ROWS), pairs)} | 2x |")
    click.echo("\n| sampling | 100k rows | 1M rows | ratio | range |\n|---|---|---|---|---|")
    for name, parts in SCALED.items():
        click.echo(f"| {name} | {interleaved(ours(ROWS // 10, **parts), ours(ROWS, **parts), pairs, 300)} |")


if __name__ == "__main__":
    main()
