"""Things that users do which could go wrong without a sound. Each works, or is refused, or is warned of."""

import functools
from pathlib import Path

import pytest
import torch
from easydict import EasyDict
from torch import nn

from middleware import (
    CkptSaver,
    EpisodeCollector,
    OffPolicyLearner,
    PPOFStepCollector,
    StepCollector,
    data_pusher,
    gae_estimator,
    interaction_evaluator,
    multistep_trainer,
    online_logger,
    termination_checker,
)
from pipeline import (
    Batch,
    OnlineRLContext,
    TrainingError,
    UsageError,
    WiringError,
    declare,
    load_config,
    load_policy,
    task,
)
from pipeline.data.batch import to_arrays
from pipeline.envs import make_env_manager
from pipeline.policies import DQNPolicy
from pipeline.replay import ReplayBuffer
from pipeline.training import train
from tests.support.helpers import Scripted, config, counters, metrics, policy_for, run, same_tensors, trained


def decorated(middleware):
    @functools.wraps(middleware)
    def wrapper(ctx):
        return middleware(ctx)

    return wrapper


@pytest.mark.parametrize("hide", [decorated, lambda middleware: lambda ctx: middleware(ctx)])
def test_a_hidden_saver_and_logger_still_work_and_warn_of_a_missing_trainer(hide, caplog):
    cfg = config("ppo")
    policy = policy_for(cfg)
    run(
        StepCollector(cfg, policy, make_env_manager(cfg)),
        hide(CkptSaver(policy, cfg.run_dir)),
        hide(online_logger(cfg)),
    )
    assert same_tensors(load_policy(cfg.run_dir).state_dict(), policy.model.state_dict())
    assert metrics(cfg.run_dir)[-1]["env_step"] == 128
    assert "never updated" in caplog.text


def test_a_decorated_trainer_is_still_checked():
    with pytest.raises(WiringError, match="multistep_trainer"):
        run(decorated(multistep_trainer(Scripted())))


def test_a_bound_method_can_be_declared_and_a_coroutine_is_refused():
    seen = []
    assert len(run(declare(reads=["env_step"])(Recorder(seen).record))) == len(seen) == 1

    async def coroutine(ctx):
        pass

    with pytest.raises(TypeError, match="coroutine"):
        run(coroutine)


class Recorder:
    def __init__(self, seen):
        self.seen = seen

    def record(self, ctx):
        self.seen.append(ctx)


def test_a_single_iteration_learns_although_its_schedule_ends_at_0():
    cfg = load_config("cartpole_ppo", ["max_env_step=256", "eval.every=0"])
    train(cfg)
    assert not same_tensors(load_policy(cfg.run_dir).state_dict(), policy_for(cfg).model.state_dict())


def test_a_learning_rate_that_has_run_out_is_warned_of(caplog):
    trained("ppo", {"policy.learn.lr": dict(start=1e-3, steps=200)})
    assert caplog.text.count("decayed to 0") == 1


def test_a_buffer_that_stays_empty_and_a_missing_epsilon_handler_are_warned_of(caplog):
    cfg = config("dqn", {"policy.collect.n_sample": 2500})
    policy = policy_for(cfg)
    learner = OffPolicyLearner(cfg, policy, ReplayBuffer.from_config(cfg))
    with pytest.raises(TrainingError):
        run(StepCollector(cfg, policy, make_env_manager(cfg)), lambda ctx: None, learner, steps=4)
    assert caplog.text.count("data_pusher") == caplog.text.count("eps_greedy_handler") == 1


def test_short_runs_may_fill_the_buffer_but_a_failed_run_has_no_summary():
    cfg = config("dqn")
    policy, buffer = policy_for(cfg), ReplayBuffer.from_config(cfg)
    with task.start(ctx=OnlineRLContext()):
        task.use(StepCollector(cfg, policy, make_env_manager(cfg))).use(data_pusher(cfg, buffer))
        task.use(OffPolicyLearner(cfg, policy, buffer)).run(3)
        task.run(13)
    assert task.ctx.train_iter == 1
    with pytest.raises(TrainingError):
        run(CkptSaver(policy, "run"), lambda ctx: None, multistep_trainer(policy), termination_checker(0), steps=9)
    assert not Path("run/summary.json").exists()


def test_n_step_returns_stop_at_a_terminal_that_the_user_set():
    cfg, policy = config("dqn", {"policy.nstep": 3, "policy.gamma": 0.5}), Scripted()
    policy.process_transition = lambda obs, output, timestep: {"terminated": obs[:, 2] == 1}
    buffer = ReplayBuffer.from_config(cfg)
    (ctx,) = run(StepCollector(cfg, policy, counters(9)), data_pusher(cfg, buffer))
    assert ctx.trajectories.done.tolist() == [False, True, False, False]
    rows = {(row.obs[2].item(), row.reward.item(), bool(row.terminated)) for row in buffer.sample(99)}
    assert rows == {(0, 1.5, True), (1, 1, True), (2, 1.5, False), (3, 1, False)}


def test_what_would_corrupt_collected_data_is_refused():
    env = counters(3)
    with pytest.raises(UsageError, match="evaluation=True"):
        run(
            PPOFStepCollector(0, Scripted(), env, 1),
            interaction_evaluator(config("dqn", {"eval.every": 1}), Scripted(), env),
        )
    with pytest.raises(UsageError, match=r"ctx\.obs was replaced"):
        run(PPOFStepCollector(0, Scripted(), counters(3), 1, between=[lambda ctx: setattr(ctx, "obs", ctx.obs * 2)]))
    policy = Scripted()
    policy.collect = lambda obs: {"action": [0], "reward": [5.0]}
    with pytest.raises(UsageError, match="the env's columns"):
        run(PPOFStepCollector(0, policy, counters(3), 1))


@pytest.mark.parametrize(
    "change",
    [
        lambda policy: policy.model.layers.__setitem__(1, nn.Tanh()),
        lambda policy: setattr(policy, "greedy", policy.collect),
    ],
)
def test_a_policy_that_was_changed_in_code_does_not_load_as_a_stock_one(change):
    policy = policy_for(config("dqn"))
    change(policy)
    run(CkptSaver(policy, "run"))
    with pytest.raises(UsageError, match="load_policy_state"):
        load_policy("run")


def test_the_fused_path_notices_a_changed_target():
    policy, obs = policy_for(config("dqn", {"policy.gamma": 1})), torch.zeros(2, 4)
    batch = Batch(dict(obs=obs, next_obs=obs, action=[0, 1], reward=[0.0, 0.0], terminated=[False, False]))
    assert policy.learn(batch)["loss"] < 1
    policy.target_model.layers[-1].bias.data = torch.full((2,), 100.0)
    assert policy.learn(batch)["loss"] == pytest.approx(99.5, abs=1)
    assert policy.fused


def test_an_edit_through_one_batch_is_seen_through_another_of_the_same_columns():
    batch = Batch({"reward": torch.zeros(4).numpy()[::2]})
    Batch(batch).reward.add_(1)
    assert to_arrays(batch)["reward"].tolist() == [1, 1]


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_ppo_on_episodes_that_span_the_warm_up(env):
    overrides = {"env.id": env, "env.max_episode_steps": 5, "policy.collect.n_episode": 10, "policy.learn.lr": 1e-12}
    cfg = config("ppo", overrides | {"policy.model.log_std_init": -1})
    policy = policy_for(cfg)
    collector = EpisodeCollector(cfg, policy, make_env_manager(cfg), random_collect_size=2)
    seen = run(collector, gae_estimator(cfg, policy), multistep_trainer(policy), steps=2)
    assert [len(ctx.train_data) for ctx in seen] == [10, 50]
    assert seen[1].train_output[0]["approx_kl"] < 1e-4


def test_a_three_method_policy_with_per_env_state_and_an_eps_argument_can_be_evaluated():
    class Stateful(Scripted):
        def __init__(self):
            self.steps = [0] * 2

        def collect(self, obs, eps):
            return [int(eps)] * len(obs)

        def reset(self, env_ids):
            for env_id in env_ids:
                self.steps[env_id] = 0

    cfg = config("dqn", {"env.id": "tests.support.toy_envs:Counter-v0", "env.num_envs": 2, "eval.every": 1})
    assert run(interaction_evaluator(cfg, Stateful(), make_env_manager(cfg, evaluation=True)))[0].eval_value == 3


def test_a_state_that_cannot_be_saved_fails_before_the_first_step():
    policy = Scripted()
    policy.state_dict = lambda: {"seen": set()}
    with pytest.raises(UsageError, match="seen"):
        run(lambda ctx: pytest.fail("a step ran"), CkptSaver(policy, "run"))


def test_configs_made_or_edited_by_hand():
    cfg = EasyDict(env=dict(id="CartPole-v1"), policy=dict(type="dqn"), replay=dict(size=5))
    env = make_env_manager(cfg)
    policy = DQNPolicy(cfg, env.observation_space, env.action_space)
    assert ReplayBuffer.from_config(cfg).capacity == 5
    policy.cfg.run_dir = Path("run")
    run(CkptSaver(policy, policy.cfg.run_dir))
    assert load_policy("run").policy.cfg.run_dir == "run"


@pytest.mark.parametrize(
    "overrides",
    [
        {"env.id": ":CartPole-v1"},
        {"env.id": "envs/mine.py:A-v0"},
        {"env.id": "torn:A-v0"},
        {"env.kwargs.max_episode_steps": "abc"},
        {"custom.items": 3},
        {"recipe": "os:getcwd"},
        {"threads": 1e10},
        {"replay.size": 1e15},
        {"policy.model.dueling": True, "policy.model.network": "tests.support.networks:OwnQ"},
    ],
    ids=str,
)
def test_more_bad_input_is_named_by_its_key(overrides):
    Path("torn.py").write_text("def (")
    with pytest.raises(UsageError, match=next(iter(overrides)).removesuffix(".items")):
        trained("dqn", overrides)
