"""A `BatchedEnv` on tensors, against the same task on arrays: on the CPU, on a pretend device and on a GPU."""

from collections import Counter
from contextlib import contextmanager, nullcontext
from functools import partial

import numpy as np
import pytest
import torch

import middleware as mw
from pipeline import Batch, UsageError, declare, evaluate, load_policy, train
from pipeline.data import trees
from pipeline.data.batch import to_arrays, to_dict
from pipeline.envs import BatchedEnvManager, EnvError, make_env_manager
from pipeline.policies import PPOPolicy, make_policy, takes_arrays
from pipeline.training import composed
from tests.support.helpers import config, long_case, metrics, policy_for, run, trained
from tests.support.pretend_device import DEVICE, HostWaited, pretend_device
from tests.support.resumable import assert_resumes_exactly, resumable
from tests.support.tensor_envs import Homing, homing

BRIEF = {"max_env_step": 48, "policy.collect.n_sample": 16, "policy.learn.batch_size": 8, "log.every": 16}
NORMALIZED = {
    "policy.connectors.env_to_model": ["normalize_observations"],
    "policy.connectors.learner": ["normalize_rewards"],
}
HISTORY = {"policy.connectors.env_to_model": [dict(type="frame_stack", frames=2), "previous_action_reward"]}
PRIVILEGED = {"policy.model.actor_keys": ["place", "side"], "policy.learn.epochs": 1}
REPLAY = {"policy.random_collect_size": 16, "policy.learn.update_per_collect": 2, "replay.storage": "device"}
CASES = [
    pytest.param("ppo", "box", NORMALIZED | PRIVILEGED, id="ppo"),
    long_case("ppo", "mixed", {"policy.model.recurrent": "gru", "policy.model.max_seq_len": 3}, id="gru"),
    long_case("impala", "discrete", HISTORY, id="impala"),
    long_case("sac", "box", REPLAY | NORMALIZED, id="sac"),
    long_case("td3", "box", REPLAY | {"replay.sampler": "prioritized"}, id="td3"),
    long_case("dqn", "discrete", REPLAY | {"policy.nstep": 2}, id="dqn"),
]
# In an iteration of 4 steps and 2 updates or more, by the function that reads.
_OF_ROLLOUTS = {"_numbers": 1, "as_numbers": 1}  # The explained variance, and the metrics of all minibatches.
_OF_STATISTICS = {"update": 3, "_returns_on": 1}  # The moments of two parts and of the returns; the open episodes.
FURTHER_WAITS = {
    "ppo": _OF_ROLLOUTS | _OF_STATISTICS | {"_behaviour": 1},
    "gru": _OF_ROLLOUTS | {"_behaviour": 1, "segment_ends": 3},
    "impala": _OF_ROLLOUTS | {"_numbers": 2},
    "sac": {"as_numbers": 2} | _OF_STATISTICS,
    "td3": {"as_numbers": 2, "feedback": 2},
    "dqn": {"as_numbers": 2, "column": 4},  # N-step returns follow the end flags and the episode ids.
}
ACCELERATORS = [DEVICE, pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.filterwarnings("ignore")])]


def on(device):
    return pretend_device() if device == DEVICE else nullcontext()


def iterations(algorithm, actions, overrides, device):
    """Train, and return each iteration's columns and counts, the final weights, and the devices of the columns."""
    columns, counts, devices = {}, [], set()

    def note(ctx):
        batch = ctx.trajectories if "replay.storage" in overrides else ctx.train_data
        columns[str(len(counts))] = to_arrays(batch)
        devices.update(leaf.device.type for _, leaf in trees.leaves(to_dict(batch.clone())))
        counts.append(
            (ctx.env_step, ctx.env_episode, ctx.started_episodes, ctx.episode_lengths, ctx.trajectory_end_idx)
        )
        columns[f"returns {len(counts)}"] = np.array(ctx.episode_returns)

    with on(device):
        with composed(cfg := config(algorithm, homing(device, BRIEF | overrides, actions=actions))) as task:
            task.use(declare()(note))
            task.run()
        columns["weights"] = to_arrays(load_policy(cfg.run_dir).state_dict())
    return dict(trees.leaves(columns)), counts, devices


@pytest.mark.parametrize("device", ["cpu", *ACCELERATORS])
@pytest.mark.parametrize(("algorithm", "actions", "overrides"), CASES)
def test_training_has_the_numbers_that_it_has_on_arrays(algorithm, actions, overrides, device):
    ours, our_counts, devices = iterations(algorithm, actions, overrides, device)
    theirs, their_counts, _ = iterations(algorithm, actions, overrides, None)
    assert (our_counts, devices, ours.keys()) == (their_counts, {device}, theirs.keys())
    assert our_counts[-1][1] >= 8
    tolerance = {"cpu": 0, DEVICE: 1e-5, "cuda": 1e-3}[device]
    for name, column in theirs.items():
        np.testing.assert_allclose(ours[name], column, tolerance, tolerance, err_msg=name, strict=True)


@pytest.mark.parametrize(("algorithm", "actions", "overrides"), CASES)
def test_the_host_waits_once_for_a_collection_and_never_for_a_step_or_a_minibatch(
    algorithm, actions, overrides, request
):
    overrides = homing(DEVICE, BRIEF | overrides | {"max_env_step": 32}, actions=actions)
    with pretend_device() as device, composed(config(algorithm, overrides)) as task:
        marks = []
        task.use(declare()(lambda ctx: marks.append(len(device.waits))))
        task.run()
    waits = device.waits[marks[0] : marks[1]]
    expected = {"read_totals": 1} | FURTHER_WAITS[request.node.callspec.id]
    assert Counter(wait.place.partition(":")[0] for wait in waits) == expected, waits


@contextmanager
def cuda_raising_on_syncs():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("device", [long_case(DEVICE), ACCELERATORS[1]])
def test_a_whole_step_runs_on_a_device_that_raises_at_each_wait(device):
    @declare()
    def forbid(ctx):
        steps.append(ctx.env_step)
        raising = cuda_raising_on_syncs if pretend is None else pretend.raising_on_reads
        with raising() if ctx.env_step else nullcontext():  # The first step launches the envs, through the host.
            yield

    steps, edits = [], {"middleware": [dict(use=forbid, before="inferencer")], "policy.learn.epochs": 1}
    with on(device) as pretend:
        train(config("ppo", homing(device, BRIEF | NORMALIZED | edits)))
    assert steps == list(range(0, 48, 4))


def collected(device, policy=None, between=lambda env: (), overrides=None, collector=mw.StepCollector, after=()):
    """Return two iterations' contexts, and the collector's description of its path."""
    cfg = config("ppo", homing(device, BRIEF | (overrides or {}), actions="discrete"))
    env = make_env_manager(cfg)
    policy = policy or make_policy(cfg, env.observation_space, env.action_space)
    step = collector(cfg, policy, env, between=between(env))
    return run(step, *after, steps=2), step.describe_path() if collector is mw.StepCollector else None


def assert_same_rows(ours, theirs):
    for one, other in zip(ours, theirs, strict=True):
        assert trees.equal(*(to_arrays(each.trajectories) for each in (one, other)))
        assert (one.episode_returns, one.episode_lengths) == (other.episode_returns, other.episode_lengths)


def test_middleware_in_a_step_get_tensors_and_may_write_tensors_or_arrays_without_a_read():
    @declare()
    def veer(ctx):
        seen.append(type(ctx.action))
        ctx.action = -ctx.action
        if ctx.env_step % 8:  # In every other step.
            ctx.inference_output["gust"] = ctx.obs["wind"] * 2
        with device.raising_on_reads():
            yield

    def between(env):
        return [veer, mw.step_counter(env), mw.policy_versioner()]

    with pretend_device() as device:
        seen = []
        (ours, path), (theirs, _) = collected(DEVICE, between=between), collected(None, between=between)
        assert_same_rows(ours, theirs)
        assert ours[0].trajectories.gust[:2, 0].bool().tolist() == [False, True]
    assert (path, seen) == ("on meta", [torch.Tensor] * 8 + [np.ndarray] * 8)


def test_a_reset_in_the_middle_of_a_collection_cuts_the_episodes_as_it_does_on_arrays():
    @declare()
    def upset(ctx):
        yield
        if ctx.env_step in (8, 32):
            envs[-1].reset()

    envs, results = [], []
    for device in ("cpu", None):
        contexts, _ = collected(device, between=lambda env: envs.append(env) or [upset])
        results.append(contexts)
    assert_same_rows(*results)
    assert results[0][0].trajectories.done[1::4].all()


@pytest.mark.long
def test_the_key_middleware_edits_a_step_on_the_device():
    @declare()
    def stand_still(ctx):
        ctx.action = torch.zeros_like(ctx.action)

    @declare()
    def note(ctx):
        actions.append(ctx.trajectories.action)

    actions, edits = [], [dict(use=stand_still, before="rolloutor"), dict(use=note, after="StepCollector")]
    with pretend_device():
        train(config("ppo", homing(DEVICE, BRIEF | {"middleware": edits, "policy.learn.epochs": 1})))
        assert [(each.device.type, each.count_nonzero().item()) for each in actions] == [(DEVICE, 0)] * 3


class Opposite:
    """A policy of three methods."""

    def __init__(self, device):
        self.device, self.resets = device, []

    def collect(self, obs):
        return {"action": 1 - 2 * obs.side}

    def reset(self, env_ids):
        self.resets.append(env_ids)


class OwnPPO(PPOPolicy):
    def collect(self, obs, **kwargs):
        output = super().collect(obs, **kwargs)
        output.doubt = output.logit.softmax(1).amin(1) * obs.wind[:, 0]
        return output


class ArrayPPO(PPOPolicy):
    @takes_arrays
    def explore(self, outputs, mask):
        return np.argmin(outputs[0], axis=1)


def test_a_policy_with_a_reset_of_its_own_is_told_of_each_end():
    with pretend_device():
        policies = Opposite(DEVICE), Opposite("cpu")
        (ours, path), (theirs, _) = collected(DEVICE, policies[0]), collected(None, policies[1])
        assert_same_rows(ours, theirs)
    assert policies[0].resets == policies[1].resets == [[0, 1, 2, 3]]
    assert path == "on meta, but the policy's reset needs a read in each step"


@pytest.mark.parametrize(("algorithm", "reads"), [(OwnPPO, 1), long_case(ArrayPPO, 1 + 4)])
def test_a_subclass_of_policy_acts_on_the_device_unless_it_asks_for_arrays(algorithm, reads):
    with pretend_device() as device:
        theirs, _ = collected(None, overrides={"policy.type": algorithm})
        mark = declare()(lambda ctx: setattr(ctx, "waits", len(device.waits)))
        ours, _ = collected(DEVICE, overrides={"policy.type": algorithm}, after=[mark])
        assert ours[1].waits - ours[0].waits == reads
        assert_same_rows(ours, theirs)


@pytest.mark.long
def test_what_needs_the_host_goes_through_it(caplog):
    with pretend_device():
        ours, path = collected(DEVICE, overrides={"device": "cpu"})
        assert_same_rows(ours, collected(None)[0])
        assert path == "through the host, because the policy is on cpu, and the envs are on meta"
        assert "Set device=meta" in caplog.text
        episodes, three = [], {"policy.collect.n_episode": 3}
        for device in (DEVICE, None):
            by_episode = collected(device, collector=mw.EpisodeCollector, overrides=three)[0][1].episodes
            regrouped = collected(device, after=[mw.compact_observations, mw.whole_episodes()])[0][1].episodes
            episodes.append(to_arrays(Batch.cat([each.to("cpu") for each in by_episode + regrouped])))
        assert trees.equal(*episodes)


@pytest.mark.long
def test_hindsight_relabels_the_same_episodes_as_on_arrays():
    overrides = BRIEF | REPLAY | NORMALIZED | {"env.id": "tests.support.tensor_envs:GoalHoming", "max_env_step": 32}
    with pretend_device():
        ours, theirs = (
            metrics(trained("td3", homing(each, overrides | {"hindsight.goals": 1})))[-1] for each in (DEVICE, None)
        )
    assert ours["critic_loss"] == pytest.approx(theirs["critic_loss"], rel=1e-4)


def spoiled(step, **changes):
    """`Homing`, of which this step's outcome is edited."""

    class Spoiled(Homing):
        steps = 0

        def advance(self, action):
            self.steps, given = self.steps + 1, super().advance(action)
            edits = {name: change(getattr(given, name)) for name, change in changes.items()}
            return given._replace(**edits) if self.steps == step else given

    return BatchedEnvManager(partial(Spoiled, device="cpu", actions="discrete"), 3)


def with_row(row, value, part=None):
    def change(given):
        column = given if part is None else given[part]
        column = torch.where((torch.arange(3) == row).reshape(-1, *[1] * (column.ndim - 1)), value, column)
        return column if part is None else given | {part: column}

    return change


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"reward": with_row(1, np.nan)}, "Env 1 failed in step: reward is nan, at step 2 of its episode"),
        ({"obs": with_row(2, np.inf, "wind")}, r"Env 2 failed in step: obs.wind\[0\] is infinite, at step 2"),
        ({"obs": with_row(0, 2, "side")}, "Env 0 failed in step: obs.side is 2, but its space"),
        ({"obs": with_row(0, 0.5, "side")}, "Env 0 failed in step: obs.side is 0.5, which its space's int64 can't"),
        ({"final_obs": with_row(1, np.nan, "place"), "truncated": with_row(1, True)}, r"Env 1 .*place\[0\] is NaN"),
        ({"reward": lambda reward: reward[:, None]}, r"reward has shape \(3, 1\), not \(3,\)"),
        ({"obs": lambda obs: obs["place"]}, "obs does not have the parts"),
    ],
)
def test_bad_data_is_named_as_on_arrays_before_anything_can_learn_from_it(changes, said):
    with pytest.raises(EnvError, match=said):
        run(mw.PPOFStepCollector(0, Opposite("cpu"), spoiled(2, **changes), 12))


def test_after_a_handled_error_no_invalid_row_is_delivered():
    env = spoiled(2, reward=with_row(1, np.nan))
    collector = mw.PPOFStepCollector(0, Opposite("cpu"), env, 6)

    @declare(writes=["trajectories"])
    def retry(ctx):
        with pytest.raises(EnvError):
            collector(ctx)
        env.set_attr("steps", 2)  # That builds the env anew.
        collector(ctx)

    assert run(retry)[0].trajectories.reward.isfinite().tolist() == [True] * 6


def test_a_mask_may_come_with_observations_on_the_device():
    with pretend_device():
        policy = policy_for(config("ppo", {"device": DEVICE}))
        obs, mask = torch.zeros(2, 4, device=DEVICE), np.array([[False, True], [True, False]])
        assert policy.collect(obs, mask=mask).action.tolist() == policy.greedy(obs, mask).action.tolist() == [1, 0]


def test_info_keys_are_recorded_and_wrong_actions_are_refused():
    env = spoiled(2, info=lambda _: {"hit": {"wall": torch.tensor([True, False, True])}, "level": 7})
    env.info_keys = ["hit.wall", "level"]
    rows = run(mw.PPOFStepCollector(0, Opposite("cpu"), env, 6))[0].trajectories
    assert (rows.info_hit_wall.tolist(), rows.info_level.tolist()) == ([0, 1, 0, 0, 0, 1], [0, 7] * 3)
    for action, said in (
        (torch.zeros(3, 1), r"need actions of shape \(3,\)"),
        (torch.full((3,), 0.5), "whole numbers"),
    ):
        between = [declare()(lambda ctx, action=action: setattr(ctx, "action", action))]
        with pytest.raises(UsageError, match=said):
            run(mw.PPOFStepCollector(0, None, spoiled(0), 6, between=between))


@pytest.mark.long
@pytest.mark.parametrize(
    ("algorithm", "device", "overrides"),
    [
        ("ppo", "cpu", NORMALIZED | {"policy.learn.epochs": 1}),
        ("ppo", DEVICE, NORMALIZED | HISTORY | {"policy.model.recurrent": "lstm", "policy.learn.epochs": 1}),
        ("sac", DEVICE, {"replay.storage": "device", "policy.learn.update_per_collect": 1, "policy.nstep": 2}),
    ],
)
def test_it_resumes_to_the_same_bits(algorithm, device, overrides):
    def make_config():
        return resumable(algorithm, homing(device, overrides | {"max_env_step": 64, "eval.every": 32}))

    with on(device):
        assert_resumes_exactly(make_config, steps=(33,))


@pytest.mark.long
def test_ppo_learns_to_steer_home_on_tensors():
    # An episode pays at most 6. Standing still pays 2.8, and the best actor that is blind to the wind 5.6.
    overrides = {"max_env_step": 12_288, "env.num_envs": 64, "policy.collect.n_sample": 512, "policy.learn.lr": 1e-2}
    overrides |= {"policy.learn.batch_size": 256, "policy.learn.epochs": 4, "policy.gamma": 0.5}
    result = train(config("ppo", homing("cpu", PRIVILEGED | overrides)))
    assert evaluate(result, episodes=50).mean_return > 5.2


def test_the_pretend_device_computes_and_raises_on_reads_and_on_mixed_devices():
    with pretend_device() as device:
        values = torch.arange(3.0, device=DEVICE)
        values[1:] *= 2
        assert values.tolist() == [0, 2, 4]
        with pytest.raises(RuntimeError, match="same device"):
            values + torch.ones(3)
        with device.raising_on_reads():
            for read in (values.sum().item, values.cpu, values.nonzero, lambda: values[values > 0], torch.ones(2).to):
                with pytest.raises(HostWaited):
                    read(*[DEVICE] * (read.__name__ == "to"))
