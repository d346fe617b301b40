"""A run that is cut off and resumed, within one process. ../test_stop_signals.py does it with real signals."""

import gc
import json
import shutil
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import middleware as mw
from pipeline import Batch, ConfigError, OnlineRLContext, UsageError, declare, load_policy_state, resume, task
from pipeline.envs import SerialEnvManager, make_env_manager
from pipeline.replay import ReplayBuffer
from pipeline.runs.checkpoints.numbered import list_checkpoints, load_checkpoint
from pipeline.training import resume_run, train
from tests.support.helpers import ROOT, Scripted, config, long_case, metrics, policy_for, run, trained
from tests.support.resumable import (
    assert_resumes_exactly,
    copy_of_the_unfinished_stored_run,
    crashed,
    crashing_at,
    fault,
    outcome,
    resumable,
)
from tests.support.toy_envs import Drift

CONNECTORS = {
    "policy.connectors.env_to_model": ["frame_stack", "previous_action_reward", "normalize_observations"],
    "policy.connectors.learner": ["normalize_rewards"],
}
LOOP = {}
LOOP["parent"] = LOOP
EPISODES = {"recipe": "tests.support.resumable:by_episodes", "policy.collect.n_episode": 1}


@pytest.mark.parametrize(
    ("algorithm", "overrides"),
    [
        *((algorithm, CONNECTORS) for algorithm in ("ppo", "dqn", "sac")),
        *(long_case(algorithm, {}) for algorithm in ("ppo", "dqn", "sac", "impala")),
        long_case("impala", CONNECTORS),
        ("ppo", {"fused": False, "env.kwargs.continuous": True}),
        long_case("ppo", {"env.type": "parallel", "env.step_timeout": 20}),
        long_case("ppo", {"env.id": "CartPole-v1", "env.kwargs": {}, "env.max_episode_steps": 11}),
        long_case("ppo", {"env.kwargs.carries": "generators"}),
        long_case(
            "ppo", {"env.wrappers": [f"gymnasium.wrappers:Normalize{each}" for each in ("Observation", "Reward")]}
        ),
        ("ppo", {"env.kwargs.carries": "state_dict"}),
        long_case("dqn", {"policy.model.network": "tests.support.networks:OwnQ"}),
        long_case("dqn", {"replay.sampler": "prioritized", "replay.size": 50}),
        long_case("dqn", {"replay.sampler": dict(type="streaming_slice", slice_len=2), "replay.storage": "list"}),
        long_case(
            "dqn", {"replay.members": [dict(share=0.5, size=20, storage="device", sampler="without_replacement")]}
        ),
        ("dqn", EPISODES),
        long_case("dqn", EPISODES | {"custom.held_back": True}),
        long_case("sac", {"replay.sampler": "prioritized", "replay.storage": "memmap", "replay.size": 50}),
    ],
    ids=str,
)
def test_a_resumed_run_ends_with_the_same_bits(algorithm, overrides, caplog):
    resumed, unbroken = assert_resumes_exactly(partial(resumable, algorithm, overrides))
    assert torch.equal(
        *(next(iter(load_policy_state(each, best=True)["model"].values())) for each in (resumed, unbroken))
    )
    assert caplog.text == ""


def test_later_writes_to_a_mapped_ring_spoil_no_checkpoint():
    paths = iter(["unbroken", "broken"])

    def on_disk():
        storage = dict(type="memmap", path=next(paths))
        return resumable("dqn", {"replay.storage": storage, "replay.size": 30, "checkpoint.every": 70})

    assert_resumes_exactly(on_disk, steps=(50, 130))


class Remembering(Scripted):
    """Acts on the sum of its episode's observations, and learns the sum of all its states."""

    total = 0.0

    def initial_state(self, rows):
        return torch.zeros(rows)

    def collect(self, obs, state):
        return {"action": (state > 0).long(), "next_state": state + obs[:, 0]}

    def learn(self, batch):
        self.total += batch.state.sum().item()

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


def by_hand(folder, policy, *limits, extra=()):
    with task.start(ctx=OnlineRLContext()):
        resume(folder)
        task.use(mw.PPOFStepCollector(0, policy, SerialEnvManager([Drift] * 2), 6)).use(mw.concat_episodes)
        task.use(mw.trainer(None, policy)).use(mw.CkptSaver(policy, folder, every=1)).use(fault)
        for each in extra:
            task.use(each)
        for limit in limits:
            task.run(limit)
        return policy.total, task.ctx.env_step, task.ctx.total_step


@pytest.mark.parametrize("limits", [[12], [3, 1, 8]])
def test_one_call_resumes_a_script_with_recurrent_state_and_counted_runs(limits):
    for step in (13, 19, 40):
        with crashing_at(step):
            by_hand("broken", Remembering(), *limits)
    expected = by_hand("unbroken", Remembering(), *limits)
    assert by_hand("broken", Remembering(), *limits) == expected
    assert by_hand("broken", Remembering(), *limits) == expected  # Nothing is left to do.


class Predictor(torch.nn.Linear):
    """A middleware that is a module, with an optimizer, and an array that it shares with the context."""

    holds = 3

    def __init__(self):
        super().__init__(1, 1, bias=False)
        self.weight.data.fill_(1)
        self.optimizer, self.total = torch.optim.Adam(self.parameters()), np.zeros(1)

    def on_start(self, ctx):
        ctx.total = self.total
        ctx.keep("total")

    def __call__(self, ctx):
        self.optimizer.zero_grad()
        (self.weight * ctx.env_step).square().backward()
        self.optimizer.step()
        self.total += self.weight.item()


def test_a_module_resumes_with_its_optimizer_and_kept_arrays_in_place():
    with crashing_at(20):
        by_hand("broken", Remembering(), 8, extra=[Predictor()])
    by_hand("broken", Remembering(), 8, extra=[resumed := Predictor()])
    by_hand("unbroken", Remembering(), 8, extra=[unbroken := Predictor()])
    assert resumed.total == unbroken.total


@pytest.mark.parametrize("unsaveable", [{1}, torch.eye(2).to_sparse(), LOOP])
def test_a_state_that_cannot_be_saved_or_put_back_is_named(unsaveable, caplog):
    @declare()
    def keeper(ctx):
        ctx.seen = unsaveable
        ctx.keep("seen")

    by_hand("run", Remembering(), 2, extra=[keeper])
    assert caplog.text.count("Can't save ctx.seen") == 1
    by_hand("run", Remembering(), 3)
    assert "Not restored, because the checkpoint or the task lacks them: ctx.seen" in caplog.text
    forgetful = Scripted()
    forgetful.state_dict = dict
    with pytest.raises(UsageError, match="Scripted has no load_state_dict"):
        by_hand("run", forgetful, 4)


@pytest.mark.parametrize(
    "overrides",
    [
        {"env.kwargs.carries": "secretly"},
        {"env.type": "async", "env.backend": "threading"},
        {"env.type": "vector"},
    ],
    ids=str,
)
@pytest.mark.parametrize("recipe", [{}, EPISODES], ids=["steps", "episodes"])
def test_an_env_that_cannot_be_restored_starts_anew_and_says_so(overrides, recipe, caplog):
    run_dir = crashed(resumable("dqn", overrides | recipe | {"eval.every": 0}), 100)
    resume_run(run_dir)
    assert "start new episodes" in caplog.text
    buffer = ReplayBuffer.from_config(resumable("dqn"))
    buffer.load_state_dict(load_checkpoint(list_checkpoints(run_dir / "checkpoints")[-1])["state.replay"])
    rows, starts = buffer[range(len(buffer))], []
    for episode in rows.env_data_id.unique():
        own = rows[rows.env_data_id == episode]
        assert own.obs[:, 1].tolist() == list(range(len(own)))
        assert torch.equal(own.obs[1:], own.next_obs[:-1])
        assert own.done[-1] or not recipe
        starts.append(own.obs[0, 0].item())
    assert len(set(starts)) == len(starts)  # The new episodes do not repeat the run's first ones.


def test_an_episode_too_long_to_keep_is_cut(monkeypatch, caplog):
    monkeypatch.setattr("pipeline.envs.workers.runner.MOST_STEPS", 0)
    resume_run(crashed(resumable("ppo"), 100))
    assert "start new episodes" in caplog.text


def test_a_larger_budget_goes_on_and_schedules_keep_their_horizon(caplog, capsys):
    train(short := resumable("ppo", {"eval.every": 0, "policy.learn.lr": dict(start=1e-2, end=0)}))
    before = outcome(short.run_dir)
    assert resume_run(short.run_dir)["env_step"] == 210
    assert (outcome(short.run_dir), "The run is complete" in capsys.readouterr().err) == (before, True)
    assert resume_run(short.run_dir, ["max_env_step=300"])["env_step"] == 308
    assert "learning rate has decayed to 0" in caplog.text
    train(
        long := resumable("ppo", {"eval.every": 0, "policy.learn.lr": dict(short.policy.learn.lr), "max_env_step": 300})
    )
    assert outcome(short.run_dir)[:2] == outcome(long.run_dir)[:2]
    stored = json.loads(Path(short.run_dir, "config.json").read_text())
    assert (stored["max_env_step"], stored["policy"]["learn"]["lr"]["steps"]) == (300, 200)
    assert resume(resumable("ppo", {"run_dir": short.run_dir, "max_env_step": 900})).policy.learn.lr.steps == 200


def test_a_run_that_reached_its_stop_value_stays_finished():
    summary = train(cfg := resumable("ppo", {"eval.stop_value": -1e9}))
    assert summary["env_step"] == resume_run(cfg.run_dir)["env_step"] < 200


@pytest.mark.parametrize(
    ("override", "key"),
    [
        *((each, each.partition("=")[0]) for each in ("policy.model.hidden_sizes=[8]", "env.num_envs=3", "seed=1")),
        *((each, each.partition("=")[0]) for each in ("policy.type=ppo", "replay.size=99", "run_dir=other")),
        ("max_env_step=20", "max_env_step: the run has taken"),
        ("replay.sampler=prioritized", "replay.sampler.type"),
        ("policy.nstep=1", "policy.nstep"),
        ("policy.connectors.env_to_model=[normalize_observations]", "policy.connectors"),
        ("env.kwargs.width=4", "env.kwargs"),
        ("policy.learn.lrr=1", "policy.learn.lr"),
    ],
)
def test_an_override_that_does_not_fit_is_refused_by_name_and_nothing_changes(override, key):
    run_dir = crashed(resumable("dqn"), 100)
    before = {path: path.read_bytes() for path in run_dir.rglob("*.*")}
    with pytest.raises(UsageError, match=key):
        resume_run(run_dir, [override])
    assert before == {path: path.read_bytes() for path in run_dir.rglob("*.*")}


def test_a_moved_run_goes_on_with_its_mapped_buffer_and_without_torn_lines():
    train(unbroken := resumable("dqn"))
    crashed(resumable("dqn", {"run_dir": "here", "replay.storage": dict(type="memmap", path="here/replay")}), 100)
    with Path("here/metrics.jsonl").open("a") as file:
        file.write('{"env_step": 99}\n{"env_st')
    resume_run(shutil.move("here", "there"))
    assert outcome("there") == outcome(unbroken.run_dir)
    assert not Path("here").exists()


def test_without_replay_in_its_checkpoints_a_run_says_that_it_lacks_it(caplog):
    run_dir = crashed(resumable("dqn", {"checkpoint.replay": False}), 100)
    assert resume_run(run_dir)["env_step"] == 210
    assert "lacks them: replay" in caplog.text


def test_a_task_without_a_visible_saver_refuses_to_pass_for_resumed():
    cfg = config("ppo", {"run_dir": trained("ppo"), "log.every": 1})
    policy = policy_for(resume(cfg))
    with pytest.raises(ConfigError, match="takes a CkptSaver"):
        run(mw.StepCollector(cfg, policy, make_env_manager(cfg)), mw.online_logger(cfg))


@pytest.mark.parametrize("algorithm", ["ppo", "dqn", "sac"])
def test_runs_stored_with_the_policy_alone_resume(algorithm, caplog):
    run_dir = Path(shutil.copytree(ROOT / "tests" / "stored" / "format_1" / algorithm, "old"))
    before, lines = json.loads((run_dir / "summary.json").read_text()), metrics(run_dir)
    summary = resume_run(run_dir, [f"max_env_step={before['env_step'] + 300}"])
    assert summary["train_iter"] > before["train_iter"]
    assert metrics(run_dir)[: len(lines)] == lines
    assert "only the policy and the counters" in caplog.text


def test_a_run_stored_in_format_1_in_mid_episode_resumes_whole(caplog, monkeypatch):
    run_dir = Path(copy_of_the_unfinished_stored_run("old", monkeypatch))
    saved = load_checkpoint(list_checkpoints(run_dir / "checkpoints")[-1])
    assert resume_run(run_dir)["env_step"] == 210
    buffers = [
        ReplayBuffer.from_config(resumable("dqn", {"replay.sampler": "prioritized", "replay.size": 250}))
        for _ in range(2)
    ]
    buffers[0].load_state_dict(saved["state.replay"])
    buffers[1].load_state_dict(load_checkpoint(list_checkpoints(run_dir / "checkpoints")[-1])["state.replay"])
    assert (len(buffers[0]), len(buffers[1]), caplog.text) == (98, 210, "")
    assert torch.equal(buffers[0][range(98)].obs, buffers[1][range(98)].obs)


@pytest.mark.long
def test_memory_stays_flat_over_many_episodes():
    used = []

    @declare()
    def measure(ctx):
        if ctx.total_step in (120, 320):  # Python's and NumPy's caches fill up before that.
            gc.collect()
            used.append(tracemalloc.get_traced_memory()[0])

    settings = {"replay.size": 64, "replay.sampler": dict(type="prioritized_slice", slice_len=2), "log.every": 500}
    cfg = resumable("dqn", CONNECTORS | settings | {"policy.collect.n_sample": 40, "env.max_episode_steps": 2})
    policy, buffer = policy_for(cfg), ReplayBuffer.from_config(cfg)
    steps = mw.StepCollector(cfg, policy, make_env_manager(cfg)), mw.data_pusher(cfg, buffer)
    with task.start(ctx=OnlineRLContext()):
        for each in (*steps, mw.OffPolicyLearner(cfg, policy, buffer), mw.online_logger(cfg), measure):
            task.use(each)
        task.use(mw.CkptSaver(policy, cfg.run_dir, every=2000))
        tracemalloc.start()
        task.run(321)
        tracemalloc.stop()
    assert used[1] - used[0] < 8 * 4000  # Less than a pointer for each episode between the two.


@pytest.mark.long
def test_saving_a_large_buffer_takes_little_more_memory_and_shares_unchanged_chunks():
    def peak():
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024

    buffer, policy = ReplayBuffer(30_000), Remembering()
    for start in range(30):
        buffer.extend(Batch({"obs": np.full((1000, 1000), start, np.float64)}))
    holder = declare()(lambda ctx: setattr(ctx, "env_step", ctx.env_step + 1))
    holder.holds = [buffer]
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        pytest.skip("the peak memory can't be reset here")
    before = peak()
    run(holder, mw.CkptSaver(policy, "run", every=1), steps=3)
    assert peak() - before < buffer.nbytes / 2
    files = [
        {path.stat().st_ino for path in each.glob("*") if len(path.stem) == 64}
        for each in list_checkpoints(Path("run/checkpoints"))
    ]
    assert (len(files[0]), files[0] == files[2], files[0] & files[1]) == (15, True, set())
