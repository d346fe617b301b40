"""Loads a trained policy from a run directory."""

import os
from pathlib import Path
from typing import Any

import torch

from pipeline.config.schema.common import Family
from pipeline.config.validated import Config, family_of
from pipeline.config.validation import with_defaults
from pipeline.connectors import Connectors, NormalizeRewards
from pipeline.connectors.from_config import connectors_from
from pipeline.data.spaces import (
    from_plain,
)
from pipeline.kernel.errors import UsageError
from pipeline.policies.base import Policy
from pipeline.policies.ippo import IPPOPolicy
from pipeline.policies.protocol import PolicyDescription
from pipeline.policies.registry import make_policy
from pipeline.runs.checkpoints.numbered import newest_whole
from pipeline.runs.directory import check_is_run
from pipeline.trained.policy import TrainedPolicy
from pipeline.trained.stored_run import StoredRun, opened_run
from pipeline.trained.team import TrainedTeam


def load_policy(
    run_dir: str | os.PathLike[str],
    model: torch.nn.Module | None = None,
    *,
    connectors: Connectors | None = None,
    best: bool = False,
    trust: bool = False,
) -> TrainedPolicy | TrainedTeam:
    """Load the policy of a run's newest whole checkpoint, or of its `best` evaluated one, on the CPU.

    If the run was given a `model=`, or connector stages of your own, pass equivalent ones here. Without `trust`,
    nothing inside the run directory is imported, and stored names must lead to the expected classes or to your code.
    """
    with opened_run(run_dir, trust=trust) as run:
        return policy_of(run, model, connectors=connectors, best=best)


def policy_of(
    run: StoredRun, model: torch.nn.Module | None = None, *, connectors: Connectors | None = None, best: bool = False
) -> TrainedPolicy | TrainedTeam:
    """Do what `load_policy` does, inside the block that has opened the run."""
    path = run.path
    components = _components(path, best)
    description = run.with_local_names(components.get("policy_description"))
    if description is None or description["was_customized"]:
        raise UsageError(
            f"{path} holds a policy that your code defined or changed, which rlpipe can't rebuild. Build it, "
            "and give its load_state_dict the result of pipeline.load_policy_state(run_dir)."
        )
    if description["network_was_passed"] and model is None:
        raise UsageError(
            f"{path} was trained with a network passed as model=. Pass one like it: load_policy(run_dir, model=...). "
            'To load without that, name it in the config as policy.model.network="module:Class".'
        )
    cfg = Config({**with_defaults(run.config), "device": "cpu", "threads": None, "fused": False})
    spaces_of_run = from_plain(description["observation_space"]), from_plain(description["action_space"])
    if family_of(cfg) is Family.MULTI_AGENT:
        team = make_policy(cfg, *spaces_of_run, model, connectors=connectors)
        assert isinstance(team, IPPOPolicy)
        team.load_state_dict(components["policy"])
        return TrainedTeam(team)
    cfg["policy"]["connectors"] = {}
    if connectors is not None:
        _add_reward_scale(connectors, description)
    policy = make_policy(cfg, *spaces_of_run, model, connectors=connectors or _rebuilt_connectors(path, description))
    assert isinstance(policy, Policy)
    stored, own = components["policy"].get("connectors", {}), policy.connectors.state_dict()
    # Learner stages that were left out do not change how it acts.
    policy.connectors.load_state_dict(
        {key: each for key, each in stored.items() if key in own or key[:8] != "learner."}
    )
    try:
        policy.model.load_state_dict(components["policy"]["model"])
    except RuntimeError as error:
        raise UsageError(f"The network does not fit the weights in {path}: {error}") from error
    return TrainedPolicy(policy)


def load_policy_state(run_dir: str | os.PathLike[str], *, best: bool = False) -> Any:
    """Return what the policy's `state_dict` returned when the newest or the `best` checkpoint was saved."""
    return _components(Path(run_dir).expanduser(), best)["policy"]


def _add_reward_scale(connectors: Connectors, description: PolicyDescription) -> None:
    """Add the reward normalisation that the run had, without which `value` would not be in the env's units."""
    stored = [each for each in (description.get("connectors") or {}).get("learner", ()) if each]
    was_scaled = any(each["type"] == NormalizeRewards.kind for each in stored)
    if was_scaled and not any(isinstance(stage, NormalizeRewards) for stage in connectors.learner.stages):
        connectors.learner.prepend(NormalizeRewards())


def _rebuilt_connectors(path: Path, description: PolicyDescription) -> Connectors:
    if (stages := description.get("connectors")) is None:
        return Connectors()
    if None in stages["env_to_model"] + stages["model_to_env"]:
        raise UsageError(
            f"{path} was trained with connector stages that your code defined, which rlpipe can't rebuild. Pass the "
            'like, as in load_policy(run_dir, connectors=...), or name them in the config as "module:name".'
        )
    return connectors_from(stages | {"learner": [each for each in stages["learner"] if each], "defaults": False})


def _components(path: Path, best: bool) -> dict[str, Any]:
    checkpoint = newest_whole(
        check_is_run(path) / ("best" if best else "checkpoints"), ["policy", "policy_description"]
    )
    if checkpoint is None and best:
        raise UsageError(f"{path} has no best checkpoint. That takes an interaction_evaluator, and eval.every above 0.")
    if checkpoint is None:
        raise UsageError(f"{path} has no checkpoint yet. CkptSaver writes them, at the latest when the run ends.")
    return checkpoint.components
