"""Reports which path the policies of a task take: the fused one, or the eager one and why."""

from collections.abc import Iterable, Iterator

from pipeline.kernel.chain import Step
from pipeline.kernel.declarations import name_of, policy_of, walk
from pipeline.policies.adapter import StandIn, resolve_policy
from pipeline.policies.base import Policy
from pipeline.policies.common.paths import expected_paths, taken_paths
from pipeline.policies.ippo import IPPOPolicy


def describe_paths(middleware: Iterable[Step], *, has_run: bool) -> Iterator[str]:
    """Yield a line for each step of each policy. Before a run, they come from a rehearsal on made-up rows."""
    middleware = list(middleware)
    for step in (step for each in middleware for step in walk(each)):
        if hasattr(step, "describe_path") and (path := step.describe_path()):
            yield f"{name_of(step)}, a rollout: {path}"
    found = (resolve_policy(policy_of(step)) for each in middleware for step in walk(each))
    for policy in {id(each): each for each in found if not isinstance(each, StandIn | None)}.values():
        members = policy.members if isinstance(policy, IPPOPolicy) else {"": policy}
        for name, member in members.items():
            label = f"{type(policy).__name__} {name}".strip()
            if isinstance(member, Policy):
                yield from (f"{label}, {line}" for line in (taken_paths if has_run else expected_paths)(member))
            else:
                yield f"{label}: eager, because only a subclass of Policy is compiled"
