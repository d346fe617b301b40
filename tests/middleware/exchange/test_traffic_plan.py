"""What a task's declarations say must travel between its nodes."""

import middleware as mw
from middleware.exchange.traffic_plan import Traffic
from pipeline import OnlineRLContext, Role, declare, task
from tests.support.helpers import Scripted, counters


def test_declared_fields_travel_to_the_nodes_that_need_them():
    def step(role, **declaration):
        return declare(role=role, **declaration)(lambda ctx: None)

    policy, extra_model = Scripted(), Scripted()
    with task.start(ctx=OnlineRLContext()):
        task.use(mw.PPOFStepCollector(0, policy, counters(3), 4))
        task.use(step(Role.COLLECTOR, reads=["goal"], writes=["visits", "obs"]))
        task.use(step(Role.LEARNER, writes=["goal", "unread"])).use(step(Role.EVALUATOR, writes=["wins"]))
        traffic = Traffic(task, [extra_model], ["extra"])
    assert traffic.sent_policies == [extra_model, policy]
    assert {"visits", "metrics", "extra"} <= set(traffic.collector_fields)
    assert not {"obs", "trajectories", "env_step"} & set(traffic.collector_fields)
    assert traffic.evaluator_fields == ["wins", "metrics", "extra"]
    assert traffic.learner_fields == ["env_step", "env_episode", "train_iter", "last_eval_value", "goal"]
