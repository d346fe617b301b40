"""Summarises a set of seeds, for results.json and for the terminal."""

from collections.abc import Mapping
from statistics import fmean
from typing import Any

from pipeline.experiments.experiment import Experiment
from pipeline.experiments.statistics import bootstrap_interval, interquartile_mean

_FEW_SEEDS = 10


def results_of(experiment: Experiment, failures: Mapping[int, str]) -> dict[str, Any]:
    returns = {seed: each for seed in experiment.seeds if (each := experiment.returns_of(seed))}
    scores = [fmean(each) for each in returns.values()]
    return {
        "scores": dict(zip(map(str, returns), scores, strict=True)),
        "failed": {str(seed): why for seed, why in sorted(failures.items())},
        "episodes": experiment.overridden().eval.episodes,
        "iqm": interquartile_mean(scores) if scores else None,
        "interval": bootstrap_interval(scores),
    }


def in_words(results: Mapping[str, Any]) -> str:
    scores, failed = results["scores"], results["failed"]
    if not (scores or failed):
        return "All seeds are trained. There is no env.id, so they are not scored."
    rows = {seed: f"{score:.2f}" for seed, score in scores.items()}
    rows |= {seed: f"failed ({why})" for seed, why in failed.items()}
    lines = [f"Mean greedy return of the final weights, over {results['episodes']} episodes:"]
    lines += [f"  seed {seed:{max(map(len, rows))}}  {rows[seed]}" for seed in sorted(rows, key=int)]
    if results["interval"] is not None:
        low, high = results["interval"]
        lines.append(
            f"Interquartile mean (IQM) of {len(scores)} seeds: {results['iqm']:.2f}, "
            f"with a bootstrap 95% interval of [{low:.2f}, {high:.2f}]."
        )
        if len(scores) < _FEW_SEEDS:
            lines.append(f"With fewer than {_FEW_SEEDS} seeds, that interval tends to be too narrow.")
    elif scores:
        lines.append(f"Interquartile mean (IQM) of 1 seed: {results['iqm']:.2f}. One seed gives no interval.")
    if scores and failed:
        lines.append("The failed seeds are left out, which may flatter the result.")
    return "\n".join(lines)
