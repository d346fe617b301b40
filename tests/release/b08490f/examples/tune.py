"""Tunes a config with Optuna: python examples/tune.py cartpole_ppo --trials 20 max_env_step=50000"""

import argparse
import math
import pkgutil
from pathlib import Path

import optuna

from pipeline import OfflineRLContext, OnlineRLContext, Role, TrainingError, UsageError, declare, load_config, task


def suggest(trial: optuna.Trial) -> dict[str, float]:
    """The search space. Each name is a config key, so the best trial can be repeated with `rlpipe train`."""
    trial.suggest_float("policy.learn.lr", 1e-4, 1e-2, log=True)
    trial.suggest_categorical("policy.gamma", [0.9, 0.95, 0.98, 0.99])
    return trial.params


def train(trial: optuna.Trial, source: str, overrides: list[str]) -> float:
    cfg = load_config(source, [*overrides, *(f"{key}={value}" for key, value in suggest(trial).items())])

    @declare(role=Role.LEARNER, reads=["eval_value"])
    def prune(ctx: OnlineRLContext) -> None:
        if ctx.eval_value != -math.inf:  # This iteration has evaluated.
            trial.report(ctx.eval_value, ctx.env_step)
            if trial.should_prune():
                raise optuna.TrialPruned

    with task.start(ctx=OfflineRLContext() if "dataset" in cfg else OnlineRLContext()):
        pkgutil.resolve_name(cfg.recipe)(cfg)
        task.use(prune)
        task.run()
        return task.ctx.last_eval_value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", nargs="?", default="cartpole_ppo")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--trials", type=int, default=20)
    args = parser.parse_intermixed_args()
    try:
        cfg = load_config(args.config, args.overrides)
        if not cfg.eval.every:
            raise UsageError("eval.every: trials are compared by their evaluations. Set it above 0.")

        def objective(trial: optuna.Trial) -> float:
            own = [f"run_dir={Path(cfg.run_dir, f'trial_{trial.number}')}", "log.progress=false"]
            return train(trial, args.config, [*args.overrides, *own])

        # The first evaluation comes before much is learned, so no trial is pruned for it.
        pruner = optuna.pruners.MedianPruner(n_warmup_steps=cfg.eval.every)
        sampler = optuna.samplers.TPESampler(seed=cfg.seed)
        study = optuna.create_study(direction="maximize", sampler=sampler, pruner=pruner)
        study.optimize(objective, n_trials=args.trials, catch=[TrainingError])  # One that diverges ends only itself.
    except UsageError as error:
        parser.error(str(error))
    if not study.get_trials(states=[optuna.trial.TrialState.COMPLETE]):
        raise SystemExit("No trial was completed.")
    best = " ".join(f"{key}={value}" for key, value in study.best_params.items())
    print(f"Best evaluation: {study.best_value:.1f}, in trial {study.best_trial.number}, with {best}")


if __name__ == "__main__":
    main()
