"""Picks the single-agent policy to export, and finds the inputs that it needs."""

from contextlib import closing
from dataclasses import dataclass

from pipeline.connectors.stages.action_packing import choices_and_dimensions
from pipeline.data.spaces import Space
from pipeline.envs.factory import make_env_manager
from pipeline.envs.infos import entry_of
from pipeline.export.three_methods import ThreeMethodPolicy
from pipeline.kernel.errors import UsageError, log
from pipeline.policies.base import Policy
from pipeline.system.trust import UntrustedError
from pipeline.trained.observation_wrappers import ObservationWrappers
from pipeline.trained.policy import TrainedPolicy
from pipeline.trained.team import TrainedTeam


@dataclass
class SourcePolicy:
    """The policy that a graph is made from: a single agent's, or that of one agent of a team."""

    trained: TrainedPolicy | TrainedTeam  # What `load_policy` returned, against which the export is checked.
    policy: Policy | ThreeMethodPolicy
    observation_space: Space
    agent: str | None = None
    number: int | None = None  # The agent's number among those that share its module.
    takes_mask: bool = False
    normalization: ObservationWrappers | None = None  # Gymnasium's `NormalizeObservation`, if training had that.

    @property
    def choices(self) -> list[int]:
        return choices_and_dimensions(self.policy.connectors.action_space)[0]

    @property
    def takes_reward(self) -> bool:
        return any(stage.needs_reward for stage in self.policy.connectors.at_collection)


def source_policy_of(trained: TrainedPolicy | TrainedTeam, agent: str | None, mask: bool | None) -> SourcePolicy:
    if isinstance(trained, TrainedTeam):
        source = _member_of(trained, agent)
    elif agent is not None:
        raise UsageError("This policy was trained for a single agent: leave out --agent.")
    else:
        policy = trained.policy if isinstance(trained.policy, Policy) else ThreeMethodPolicy(trained)
        source = SourcePolicy(trained, policy, trained.acting_space)
    _add_normalization(source)
    if mask and not source.choices:
        raise UsageError(f"A mask is for discrete actions, and {source.policy.action_space} has none. Drop --mask.")
    source.takes_mask = _info_has_mask(source) if mask is None else mask
    return source


def _add_normalization(source: SourcePolicy) -> None:
    statistics = source.trained.training_envs["statistics"]
    if statistics is None or not statistics["observation_steps"]:
        return
    wrappers = source.trained.wrappers if isinstance(source.trained, TrainedPolicy) else None
    if wrappers is None or not wrappers.is_plain:
        names = wrappers.names if wrappers else statistics["observation_steps"][0]["wrapper"]
        raise UsageError(
            f"This policy's observations went through {names}, with training's statistics. Of such wrappers, a graph "
            "can hold only Gymnasium's NormalizeObservation, as the last that changes observations. Train with that, "
            "or with policy.connectors.env_to_model=[normalize_observations], which also clips."
        )
    source.normalization, source.observation_space = wrappers, wrappers.space


def _member_of(trained: TrainedTeam, agent: str | None) -> SourcePolicy:
    team, name = trained.policy, str(agent)
    if name not in team.mapping.modules:
        problem = "This policy plays several agents" if agent is None else f"The team has no agent {name!r}"
        raise UsageError(f"{problem}. Pass --agent, one of: {', '.join(team.mapping.modules)}.")
    module = team.mapping.modules[name]
    peers = team.mapping.agents[module]
    number = peers.index(name) if len(peers) > 1 else None
    return SourcePolicy(trained, team.members[module], team.observation_space[name]["obs"], name, number)


def _info_has_mask(source: SourcePolicy) -> bool:
    """Look for a mask in the env's first `info`, which no checkpoint records. It takes no step, which may do harm."""
    cfg = source.trained.adapted.cfg
    if (key := source.policy.masks.info_key) is None or cfg.env.id is None:
        return False
    if source.trained.training_envs["by_hand"] is not None:
        log.warning(
            "A script built this run's envs by hand, so the look for an action mask goes to the config's %s. "
            "Pass --mask or --no-mask to settle it.",
            cfg.env.id,
        )
    cfg.eval.num_envs = 1
    try:
        with closing(make_env_manager(cfg, evaluation=True)) as env:
            env.launch()
            found = env.ready_info(source.agent or key)
    except UntrustedError as error:
        error.add_note("The env is needed only to look for an action mask, which --mask or --no-mask skips.")
        raise
    except Exception as error:  # The export itself needs no env.
        log.warning(
            "%s can't be started, so the graph takes no action mask. If the env's info has one, pass --mask; "
            "if not, --no-mask skips this look. (%s)",
            *(cfg.env.id, str(error).partition("\n")[0]),
        )
        return False
    return any((each if source.agent is None else entry_of(each, key)) is not None for each in found)
