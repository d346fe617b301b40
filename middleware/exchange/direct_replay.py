"""`cluster.replay=direct`: the collectors write to the learner's replay buffers themselves."""

from middleware.exchange.traffic_plan import Traffic
from pipeline import Role
from pipeline.cluster.links.transport import Backend
from pipeline.cluster.replay_handle import ReplayHandle
from pipeline.policies.adapter import adapt


def share_buffers(traffic: Traffic, backend: Backend) -> list[ReplayHandle]:
    """Switch the leader's steps to buffers that collectors can reach, and return that of each `data_pusher`."""
    buffers = {id(each.buffer): each.buffer for each in traffic.pushers}
    handles = {key: backend.share_buffer(buffer) for key, buffer in buffers.items()}
    for step in (*traffic.pushers, *traffic.fetchers):
        step.use_buffer(handles.get(id(step.buffer), step.buffer))
    for pusher in traffic.pushers:
        pusher.leave_to_collectors()
    return [each.buffer for each in traffic.pushers]


def leader_needs_rows(traffic: Traffic) -> bool:
    """Tell whether anything on the leader but a `data_pusher` reads what was collected."""
    readers = [
        each
        for each in traffic.declarations(Role.LEARNER)
        if any("trajectories" in names or "episodes" in names for names in each.reads)
    ]
    connectors = [adapt(each).connectors for each in traffic.sent_policies]
    return len(readers) > len(traffic.pushers) or any(each is not None and each.has_statistics for each in connectors)
