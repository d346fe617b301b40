"""Joins several learners into a group that starts from the leader's state and shares every update."""

from collections.abc import Callable

import torch
from torch.distributed import Store

from middleware.exchange.messages import JoinLearners, ReadyToJoin
from middleware.exchange.traffic_plan import Traffic
from middleware.exchange.weights import packed, unpacked
from pipeline import Context, Role, current_task
from pipeline.cluster.learner_group import DistributedLearnerGroup
from pipeline.cluster.links.follower import FollowerLink
from pipeline.cluster.links.leader import LeaderLink
from pipeline.cluster.links.messages import Report
from pipeline.cluster.process_groups import connect_to_store, host_store
from pipeline.policies.adapter import adapt
from pipeline.runs.checkpoints.task_state import TaskState


def invite_learners(link: LeaderLink, traffic: Traffic, ctx: Context, handle_next_report: Callable[[], Report]) -> None:
    """On the leader: send its state to the other learners, if there are any, and form the group with them."""
    if not (followers := link.followers(Role.LEARNER)):
        return
    host = link.backend.host
    store = host_store(host, link.plan.learners)
    with TaskState(current_task(), None).taken(ctx) as components:
        order = JoinLearners(host, store.port, packed(components))
    for node in followers:
        link.send(node, order)
    for _ in followers:  # Here, an error or a death is seen at once. In the group's set-up it would not be.
        while not isinstance(handle_next_report(), ReadyToJoin):
            pass
    if traffic.learned_policies:
        _share_updates(traffic, store, host)


def join_learners(link: FollowerLink, traffic: Traffic, ctx: Context, order: JoinLearners) -> None:
    """On another learner: take the leader's state, and join the group."""
    TaskState(current_task(), None).adopt(ctx, unpacked(order.task_state))
    link.send(ReadyToJoin())
    if traffic.learned_policies:
        _share_updates(traffic, connect_to_store(order.host, order.port, link.plan.learners), order.host)


def _share_updates(traffic: Traffic, store: Store, host: str) -> None:
    router, policies = current_task().router, [adapt(each) for each in traffic.learned_policies]
    group = DistributedLearnerGroup(store, host, router.rank, router.peers, torch.device(policies[0].device))
    for policy in policies:
        policy.share_updates(group)
