"""Loads a trained policy from a run directory."""

import copy
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from pipeline.config.algorithms import algorithm_class
from pipeline.config.validated import Config
from pipeline.config.validation import with_defaults
from pipeline.connectors import Connectors, NormalizeRewards
from pipeline.connectors.from_config import connectors_from
from pipeline.data.spaces import (
    from_plain,
)
from pipeline.kernel.errors import UsageError
from pipeline.models.optimizers import Optimizer
from pipeline.policies.adapter import adapt
from pipeline.policies.base import Policy
from pipeline.policies.ippo import IPPOPolicy
from pipeline.policies.protocol import PolicyDescription
from pipeline.policies.registry import build_policy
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
    if description is None:
        raise _not_rebuildable(path)
    cfg = Config({**with_defaults(run.config), "device": "cpu", "threads": None, "fused": False, "init_from": None})
    subclass = _stored_subclass(path, description, has_model=model is not None)
    if description["class_takes_network" if subclass else "network_was_passed"] and model is None:
        raise UsageError(
            f"{path} was trained with a network passed as model=. Pass one like it: load_policy(run_dir, model=...). "
            'To load without that, name it in the config as policy.model.network="module:Class".'
        )
    is_stand_in = subclass is None and bool(description.get("policy_class"))
    algorithm = subclass or algorithm_class(cfg.policy.type)
    spaces = from_plain(description["observation_space"]), from_plain(description["action_space"])
    if not issubclass(algorithm, Policy):
        whole = build_policy(algorithm, cfg, *spaces, model, connectors=connectors)
        adapt(whole).load_state_dict(components["policy"])
        return TrainedTeam(whole) if isinstance(whole, IPPOPolicy) else TrainedPolicy(whole)
    policy = None
    if connectors is None and algorithm.__init__ is not Policy.__init__:  # Its constructor may add stages of its own.
        policy = build_policy(algorithm, copy.deepcopy(cfg), *spaces, model)
    if policy is None or _acting_stages(policy.connectors.describe()) != _acting_stages(description["connectors"]):
        cfg["policy"]["connectors"] = {}
        if connectors is not None:
            _add_reward_scale(connectors, description)
        policy = build_policy(
            algorithm, cfg, *spaces, model, connectors=connectors or _rebuilt_connectors(path, description)
        )
    try:
        policy.load_state_dict(_for_acting(components["policy"], policy, is_stand_in))
    except RuntimeError as error:
        raise UsageError(f"The network does not fit the weights in {path}: {error}") from error
    return TrainedPolicy(policy)


def load_policy_state(run_dir: str | os.PathLike[str], *, best: bool = False) -> Any:
    """Return what the policy's `state_dict` returned when the newest or the `best` checkpoint was saved."""
    return _components(Path(run_dir).expanduser(), best)["policy"]


def _stored_subclass(path: Path, description: PolicyDescription, *, has_model: bool) -> type | None:
    """Return the subclass that a script built by hand on its parent's config; or None if the parent is to serve."""
    name, parent_acts_alike = description.get("policy_class"), not description["was_customized"]
    if name is None or (parent_acts_alike and has_model):
        if parent_acts_alike:
            return None
        raise _not_rebuildable(path)
    try:
        return algorithm_class(name)
    except UsageError as error:
        if parent_acts_alike:
            return None
        raise UsageError(f"{path} was trained with a subclass that acts in its own way. {error}") from error


def _not_rebuildable(path: Path) -> UsageError:
    return UsageError(
        f"{path} holds a policy that your code defined or changed, which rlpipe can't rebuild. Build it, and give its "
        "load_state_dict the result of pipeline.load_policy_state(run_dir). Next time, name its class in policy.type."
    )


def _for_acting(state: dict[str, Any], policy: Policy, is_stand_in: bool) -> dict[str, Any]:
    """Return the stored state with the policy's own optimizers, and without the learner stages that it lacks.

    A parent class that stands in for a subclass takes none of that subclass's attributes.
    """
    own, parts = policy.state_dict(), {}
    for name, part in state["parts"].items():
        present = getattr(policy, name, None)
        is_optimizer = isinstance(present, Optimizer) or (isinstance(part, dict) and "param_groups" in part)
        if not (is_optimizer or (present is None and is_stand_in)):
            parts[name] = part
    stages = {
        key: each
        for key, each in state.get("connectors", {}).items()
        if key in own["connectors"] or key[:8] != "learner."
    }
    attributes = {} if is_stand_in else state.get("attributes", {})
    return state | {"parts": own["parts"] | parts, "attributes": attributes, "connectors": stages}


def _acting_stages(stages: Mapping[str, object] | None) -> object:
    return stages and json.dumps([stages["env_to_model"], stages["model_to_env"]], sort_keys=True)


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
