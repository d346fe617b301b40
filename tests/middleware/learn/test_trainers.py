import pytest
import torch

from middleware import (
    EpisodeCollector,
    OffPolicyLearner,
    StepCollector,
    data_pusher,
    offpolicy_data_fetcher,
    online_logger,
    termination_checker,
    trainer,
)
from pipeline import ConfigError, OnlineRLContext, Task, task
from pipeline.replay import ReplayBuffer
from tests.support.helpers import Scripted, config, counters, metrics, run, trained


def small(**learn):
    return config("dqn", {"policy.nstep": 1, "policy.learn": {"batch_size": 8} | learn, "policy.collect.n_episode": 2})


@pytest.mark.parametrize("collector", [StepCollector, EpisodeCollector])
def test_the_learner_waits_for_one_batch_and_then_makes_its_updates(collector):
    cfg, policy, buffer = small(update_per_collect=3), Scripted(), ReplayBuffer(100)
    seen = run(
        collector(cfg, policy, counters(2)), data_pusher(cfg, buffer), OffPolicyLearner(cfg, policy, buffer), steps=3
    )
    assert [(ctx.train_iter, ctx.train_output) for ctx in seen] == [
        (0, []),
        (3, [{"rows": 8}] * 3),
        (6, [{"rows": 8}] * 3),
    ]
    assert len(buffer) == 12


def test_fetcher_and_trainer_work_apart_with_a_middleware_between():
    cfg, policy, buffer = small(batch_size=4), Scripted(), ReplayBuffer(100)
    (ctx,) = run(
        StepCollector(cfg, policy, counters(2)),
        data_pusher(cfg, buffer),
        offpolicy_data_fetcher(cfg, buffer),
        lambda ctx: ctx.train_data.reward.mul_(5),
        trainer(cfg, policy),
    )
    assert (policy.learned[0].reward.tolist(), ctx.train_output, ctx.train_iter) == ([5] * 4, {"rows": 4}, 1)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [({"replay.size": 10}, r"replay\.size"), ({"max_env_step": 99}, r"policy\.random_collect_size")],
)
def test_a_config_under_which_the_learner_would_never_update_is_refused(overrides, message):
    with pytest.raises(ConfigError, match=f"{message}.*never update"):
        trained("dqn", overrides)


def test_a_buffer_that_would_ignore_nstep_is_refused():
    with pytest.raises(ConfigError, match="from_config"):
        offpolicy_data_fetcher(config("dqn", {"policy.nstep": 3}), ReplayBuffer(100))


@pytest.mark.parametrize(
    ("limits", "env_step"), [({"max_env_step": 8}, 8), ({"max_env_step": 9}, 12), ({"max_train_iter": 0}, 4)]
)
def test_termination_checker_finishes_the_task_that_it_runs_in(limits, env_step):
    task.finish = False
    with Task().start(ctx=OnlineRLContext()) as own:
        own.use(StepCollector(small(), Scripted(), counters(2))).use(termination_checker(**limits)).run(99)
    assert (own.ctx.env_step, task.finish) == (env_step, False)


def test_the_logger_takes_any_scalar_and_writes_valid_json():
    def report(ctx):
        ctx.train_output = [{"loss": torch.tensor(1.0), "vector": torch.ones(2), "text": "x"}, [{"loss": 3}], None]
        ctx.metrics.update(mine=ctx.total_step, bad=float("nan"), env_step=-1)

    cfg = small()
    run(online_logger(cfg), report, steps=2)
    assert metrics(cfg.run_dir) == [dict(env_step=0, env_episode=0, train_iter=0, loss=2, mine=1, bad=None)]
