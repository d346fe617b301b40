import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from middleware import (
    EpisodeCollector,
    PPOFStepCollector,
    StepCollector,
    TransitionList,
    data_pusher,
    eps_greedy_handler,
    inferencer,
    rolloutor,
)
from pipeline import UsageError
from pipeline.envs import SerialEnvManager
from pipeline.replay import ReplayBuffer
from tests.support.helpers import Scripted, config, counters, run
from tests.support.toy_envs import Counter


def sized(n_sample=4, **collect):
    return config("dqn", {"policy.nstep": 1, "policy.collect": dict(n_sample=n_sample, **collect)})


def test_the_layout_of_trajectories():
    policy = Scripted()
    collector = StepCollector(sized(3, unroll_len=2), policy, counters(2, 4, end="truncated"))
    first, second = run(collector, lambda ctx: setattr(ctx, "train_iter", 7), steps=2)
    batch = first.trajectories
    assert first.trajectory_end_idx == [2, 5]
    assert batch.obs.tolist() == [[0, 0, 0], [0, 0, 1], [0, 1, 0], [1, 0, 0], [1, 0, 1], [1, 0, 2]]
    assert batch.next_obs[:, 2].tolist() == [1, 2, 1, 1, 2, 3]
    assert batch.truncated.tolist() == batch.done.tolist() == [False, True] + [False] * 4
    assert not batch.terminated.any()
    assert (batch.action.tolist(), batch.reward.tolist()) == ([1] * 6, [1] * 6)
    assert batch.env_data_id.tolist() == [0, 0, 2, 1, 1, 1]
    assert second.trajectories.env_data_id.tolist() == [2, 3, 3, 1, 4, 4]
    assert (batch.collect_train_iter.tolist(), second.trajectories.collect_train_iter.tolist()) == ([0] * 6, [7] * 6)
    assert (second.env_step, second.env_episode, second.episode_returns, second.episode_lengths) == (
        12,
        4,
        [2, 4, 2],
        [2, 4, 2],
    )
    assert policy.resets == [[0], [0, 1], [0]]


@given(lengths=st.lists(st.integers(1, 6), min_size=1, max_size=4), n_sample=st.integers(1, 20))
def test_batches_that_were_handed_out_hold_every_step_once(lengths, n_sample):
    seen = run(PPOFStepCollector(0, Scripted(), counters(*lengths), n_sample), steps=3)
    each = -(-n_sample // len(lengths))
    for iteration, ctx in enumerate(seen):
        batch, steps = ctx.trajectories, range(iteration * each, (iteration + 1) * each)
        expected = [[env, *divmod(step, length)] for env, length in enumerate(lengths) for step in steps]
        assert batch.obs.tolist() == expected
        assert batch.terminated.tolist() == batch.done.tolist() == [t == lengths[env] - 1 for env, _, t in expected]
        assert batch.note.tolist() == [t + 100 for _, _, t in expected]
    episodes = {(*row.obs[:2].tolist(), row.env_data_id.item()) for ctx in seen for row in ctx.trajectories}
    assert len(episodes) == len({each[:2] for each in episodes}) == len({each[2] for each in episodes})


@pytest.mark.parametrize("n_episode", [1, 3, 20])
def test_whole_episodes_none_lost_and_none_twice(n_episode):
    lengths = [1, 2, 3, 4, 5, 7, 11, 13]
    seen = run(EpisodeCollector(sized(n_episode=n_episode), Scripted(), counters(*lengths), 5), steps=60)
    assert [len(ctx.episodes) for ctx in seen] == [5] + [n_episode] * 59
    assert all("note" not in episode for episode in seen[0].episodes)
    episodes = [episode for ctx in seen for episode in ctx.episodes]
    delivered = [0] * len(lengths)
    for episode in episodes:
        env = int(episode.obs[0, 0])
        assert episode.obs.tolist() == [[env, delivered[env], t] for t in range(lengths[env])]
        assert episode.done.tolist() == [False] * (lengths[env] - 1) + [True]
        delivered[env] += 1
    assert len({episode.env_data_id[0].item() for episode in episodes}) == len(episodes)
    steps_each = seen[-1].env_step // len(lengths)
    assert all(steps_each // length - count in (0, 1) for length, count in zip(lengths, delivered, strict=True))


def test_policy_outputs_begin_after_the_warm_up():
    cfg, buffer = sized(), ReplayBuffer(1000)
    collector = StepCollector(cfg, Scripted(), counters(3, 3), random_collect_size=40)
    warm_up, *later = run(collector, data_pusher(cfg, buffer), steps=4)
    assert (len(warm_up.trajectories), set(warm_up.trajectories.action.tolist())) == (40, {0, 1})
    assert "note" not in warm_up.trajectories
    assert [len(ctx.trajectories) for ctx in later] == [4] * 3
    batch = buffer.sample(2000)
    by_policy = 3 * batch.obs[:, 1] + batch.obs[:, 2] >= 20
    assert 0 < by_policy.sum() < 2000
    assert torch.equal(batch.note, torch.where(by_policy, batch.obs[:, 2] + 100, 0))


def test_an_episode_that_spans_the_end_of_the_warm_up():
    _, ctx = run(EpisodeCollector(sized(n_episode=2), Scripted(), counters(2, 4), 1), steps=2)
    assert [episode.note.tolist() for episode in ctx.episodes] == [[100, 101], [0, 0, 102, 103]]


@given(steps=st.lists(st.tuples(st.sets(st.integers(0, 2), min_size=1), st.booleans()), min_size=1, max_size=20))
def test_ragged_steps_and_columns_that_come_and_go(steps):
    transitions = TransitionList(3)
    transitions.append(np.arange(3), {"step": np.full(3, -1), "extra": {"x": np.full(3, -1)}})
    transitions.clear()
    for step, (envs, has_extra) in enumerate(steps):
        column = np.full(len(envs), step + 1)
        transitions.append(np.array(sorted(envs)), {"step": column} | ({"extra": {"x": column}} if has_extra else {}))
    batch, end_idx = transitions.to_trajectories()
    lanes = [
        [(step + 1, (step + 1) * extra) for step, (envs, extra) in enumerate(steps) if env in envs] for env in range(3)
    ]
    assert list(zip(batch.step.tolist(), batch.extra.x.tolist(), strict=True)) == [
        row for lane in lanes for row in lane
    ]
    assert end_idx == (np.cumsum([len(lane) for lane in lanes]) - 1).tolist()


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_middleware_between_inference_and_the_step(by_hand):
    raw, order = Counter(100), []
    env, policy, transitions = SerialEnvManager([lambda: raw]), Scripted(), TransitionList(1)

    def veto(ctx):
        order.append(len(raw.actions))
        ctx.action = torch.zeros(1) if ctx.obs[0, 2] % 2 else ctx.action
        yield
        order.append(len(raw.actions))

    if by_hand:
        run(inferencer(0, policy, env), veto, rolloutor(policy, env, transitions), steps=4)
        batch, _ = transitions.to_trajectories()
    else:
        batch = run(StepCollector(sized(), policy, env, between=[veto]))[0].trajectories
    assert raw.actions == batch.action.tolist() == [1, 0, 1, 0]
    assert order == [0, 1, 1, 2, 2, 3, 3, 4]
    assert env.closed


def test_process_transition_edits_what_is_stored_but_not_the_logged_return():
    class Shaping(Scripted):
        def process_transition(self, obs, output, timestep):
            timestep.obs[:] = -1
            return {"reward": timestep.reward * 2, "sum": obs[:, 2] + output["note"], "truncated": obs[:, 2] == 0}

    (ctx,) = run(StepCollector(sized(), Shaping(), counters(3)))
    batch = ctx.trajectories
    assert (batch.reward.tolist(), batch["sum"].tolist(), ctx.episode_returns) == ([2] * 4, [100, 102, 104, 100], [3])
    assert (batch.truncated.tolist(), batch.terminated.tolist()) == (
        [True, False, False, True],
        [False, False, True, False],
    )
    assert batch.obs[:, 2].tolist() == [0, 1, 2, 0]


def test_recurrent_state_is_kept_per_env_recorded_and_reset():
    class Remembering(Scripted):
        def initial_state(self, rows):
            return {"h": torch.full((rows, 1), 10.0)}

        def collect(self, obs, state):
            return super().collect(obs) | {"next_state": {"h": state.h.add_(1)}}

    first, second = run(StepCollector(sized(), Remembering(), counters(3, 9)), steps=2)
    assert first.trajectories.state.h.ravel().tolist() == [10, 11, 10, 11]
    assert second.trajectories.state.h.ravel().tolist() == [12, 10, 12, 13]


def test_epsilon_reaches_the_policy():
    cfg, policy, seen = config("dqn", {"policy.eps": dict(start=1, end=0, steps=8)}), Scripted(), []
    policy.collect = lambda obs, eps: seen.append(eps) or np.zeros(len(obs))
    run(eps_greedy_handler(cfg), StepCollector(cfg, policy, counters(9, 9, 9, 9)), steps=4)
    assert seen == [1, 0.5, 0, 0]


@pytest.mark.parametrize(
    ("output", "message"),
    [
        ({"act": [0, 0]}, "named 'action'"),
        ({"action": [0]}, "need actions of shape"),
        ({"action": [0, 0], "note": [1]}, "'note' has shape"),
        ({"action": [0, 0], "note": ["a", "b"]}, "not numbers"),
    ],
)
def test_a_malformed_policy_output_is_named(output, message):
    policy = Scripted()
    policy.collect = lambda obs: output
    with pytest.raises(UsageError, match=message):
        run(StepCollector(sized(), policy, counters(3, 3)))


def test_a_lone_envs_batches_stay_apart_as_lengths_and_columns_change():
    transitions, batches, expected = TransitionList(1), [], []
    for start, (steps, names) in enumerate([(2, "a"), (2, "a"), (2, "ab"), (5, "ab"), (2, "ab")]):
        for step in range(start, start + steps):
            transitions.append(np.arange(1), dict.fromkeys(names, np.array([step])))
        batches.append(transitions.to_trajectories()[0])
        expected.append({name: list(range(start, start + steps)) for name in names})
        transitions.clear()
    assert [{name: column.tolist() for name, column in batch.items()} for batch in batches] == expected
