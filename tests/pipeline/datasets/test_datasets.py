"""Datasets: their formats and faults, the middleware that make and read them, and the learners that use them."""

import warnings

import gymnasium as gym
import minari
import numpy as np
import pytest
import torch
from minari.data_collector import EpisodeBuffer

from middleware import StepCollector, offline_data_fetcher, offline_data_saver
from pipeline import ConfigError, OfflineRLContext, UsageError, declare, task
from pipeline.datasets import load_dataset, save_dataset
from pipeline.envs import make_env_manager
from pipeline.replay import ReplayBuffer
from tests.support.helpers import ROOT, Scripted, config, counters, policy_for, recorded, run, trained
from tests.support.learning import OFFLINE, assert_echoes, cell, learned, play
from tests.support.puzzle_envs import ACTIONS, ECHO, LEGAL, OBSERVATIONS, Echo


def d4rl(**changes):
    """Episodes of 3 and 2 steps, the first cut and the second terminated, and the start of a third."""
    columns = dict(
        observations=np.array([0.0, 1, 2, 10, 11, 20, 21])[:, None],
        actions=np.zeros((7, 1)),
        rewards=np.arange(7.0),
        terminals=np.arange(7) == 4,
        timeouts=np.arange(7) == 2,
    )
    np.savez("data.npz", **{name: each for name, each in (columns | changes).items() if each is not None})
    return "data.npz"


def test_without_next_observations_no_row_leads_into_another_episode():
    rows = load_dataset(d4rl())
    assert rows.obs[:, 0].tolist() == [0, 1, 10, 11, 20]
    assert rows.next_obs[~rows.terminated, 0].tolist() == [1, 2, 11, 21]
    assert (rows.truncated.tolist(), rows.terminated.tolist()) == ([0, 1, 0, 0, 1], [0, 0, 0, 1, 0])
    assert (rows.reward.tolist(), rows.env_data_id.tolist()) == ([0, 1, 3, 4, 5], [0, 0, 1, 1, 2])


def test_a_jump_in_the_observations_ends_an_episode_that_no_flag_does():
    rows = load_dataset(d4rl(timeouts=None, next_observations=np.array([1.0, 2, 3, 11, 12, 21, 22])[:, None]))
    assert rows.truncated.tolist() == [0, 0, 1, 0, 0, 0, 1]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(rewards=None), "'rewards' is missing"),
        (dict(actions=np.zeros((6, 1))), "'actions' has 6 rows, and the others have 7"),
        (dict(observations=np.array([[0]] * 6 + [[0, 0]], object)), "'observations' is ragged"),
        (dict(rewards=np.array([0, 0, np.nan, 0, 0, 0, 0])), "'rewards' is not finite in row 2"),
        (dict(terminals=np.zeros((7, 2))), "'terminals' must have one number for each row"),
        (dict(next_observations=np.zeros((7, 2))), "'next_observations' differs"),
        (dict(rlpipe_format=np.array(2)), "format version 2"),
        ({}, r"'observations' has rows of shape \(1,\), but the env's space is Box"),
    ],
)
def test_a_faulty_column_is_named(changes, message):
    with pytest.raises(ConfigError, match=f"The dataset data.npz can't be used: .*{message}"):
        trained("iql", {"dataset": d4rl(**changes)})


@pytest.mark.parametrize(
    ("dataset", "message"), [(None, "iql learns offline"), ("no.npz", "can't be read"), ("no/such-v0", "minari list")]
)
def test_a_dataset_that_is_not_there_is_refused(dataset, message, monkeypatch, tmp_path):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    with pytest.raises(ConfigError, match=message):
        trained("iql", {"dataset": dataset})


def test_a_minari_dataset_loads_by_id_by_folder_and_as_an_object(monkeypatch, tmp_path):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    space = gym.spaces.Dict(t=gym.spaces.Box(0, 9, (1,)), rest=gym.spaces.Tuple([gym.spaces.Discrete(2)]))
    episodes = [
        EpisodeBuffer(
            observations={"t": np.arange(steps + 1, dtype=np.float32)[:, None], "rest": (np.ones(steps + 1, int),)},
            actions=np.arange(steps),
            rewards=[1.0] * steps,
            terminations=[False] * (steps - 1) + [steps == 2],
            truncations=[False] * (steps - 1) + [steps == 3],
        )
        for steps in (3, 2)
    ]
    with warnings.catch_warnings(action="ignore"):  # About the author and such.
        made = minari.create_dataset_from_buffers(
            "toy/count-v0", episodes, observation_space=space, action_space=gym.spaces.Discrete(3)
        )
    for source in ("toy/count-v0", "minari:toy/count-v0", tmp_path / "toy/count-v0", made):
        rows = load_dataset(source, space, gym.spaces.Discrete(3))
        assert (rows.obs.t[:, 0].tolist(), rows.next_obs.t[:, 0].tolist()) == ([0, 1, 2, 0, 1], [1, 2, 3, 1, 2])
        assert (rows.truncated.tolist(), rows.terminated.tolist()) == ([0, 0, 1, 0, 0], [0, 0, 0, 0, 1])
        assert (rows.action.tolist(), rows.obs.rest["0"].tolist()) == ([0, 1, 2, 0, 1], [1] * 5)


def test_the_saver_writes_episodes_in_one_piece_and_replaces_no_file():
    def save():
        cfg = config("ppo", {"policy.collect.n_sample": 4})
        run(StepCollector(cfg, Scripted(), counters(3, 5)), offline_data_saver("saved.npz"), steps=3)

    save()
    with pytest.raises(UsageError, match="exists already"):
        save()
    rows = load_dataset("saved.npz")
    assert rows.obs[:, 2].tolist() == [0, 1, 2, 0, 1, 2, 3, 4, 0, 1, 2, 0]
    assert (rows.terminated.nonzero().ravel().tolist(), rows.truncated.nonzero().ravel().tolist()) == ([2, 7, 10], [11])
    assert {"observations", "actions", "rewards", "terminals", "timeouts"} < set(np.load("saved.npz"))
    save_dataset("again.npz", rows)
    assert torch.equal(load_dataset("again.npz").next_obs, rows.next_obs)


def test_the_fetcher_gives_every_row_once_an_epoch_in_a_new_order():
    seen = []
    with task.start(ctx=OfflineRLContext()):
        task.use(offline_data_fetcher(config("bc", {"policy.learn.batch_size": 2}), d4rl()))
        task.use(declare()(lambda ctx: seen.append((ctx.train_data.reward.tolist(), ctx.train_epoch))))
        task.run(5)
    rewards = [reward for batch, _ in seen for reward in batch]
    assert (sorted(rewards[:5]), sorted(rewards[5:])) == ([0, 1, 3, 4, 5],) * 2
    assert (rewards[:5] != rewards[5:], [epoch for _, epoch in seen]) == (True, [0, 0, 1, 1, 2])


@pytest.mark.parametrize("sampler", ["uniform", "prioritized"])
def test_demonstrations_keep_their_share_of_each_batch(sampler):
    demonstrations = recorded("tests.support.toy_envs:Counter-v0", dict(env_id=7), 40, Scripted())["dataset"]
    member = dict(load=demonstrations, share=0.25, writer="immutable", sampler=sampler)
    settings = {"env.id": "tests.support.toy_envs:Counter-v0", "replay.members": [member], "replay.sampler": sampler}
    buffer = ReplayBuffer.from_config(cfg := config("dqn", settings))
    [ctx] = run(StepCollector(cfg, None, make_env_manager(cfg), 100))
    buffer.extend(ctx.trajectories, ctx.trajectory_end_idx)
    assert (buffer.sample(64).obs[:, 0] == 7).sum() == 16
    assert (trained("dqn", settings) / "summary.json").exists()


@pytest.mark.parametrize(("end", "value", "tolerance"), [("truncated", 10, 0.5), ("terminated", 1, 0.05)])
@pytest.mark.parametrize("algorithm", ["iql", "cql"])
def test_case_1(algorithm, end, value, tolerance):
    env = "tests.support.toy_envs:Constant-v0", dict(end=end, continuous=True)
    settings = recorded(*env, 1000) | {"policy.gamma": 0.9, "policy.learn.tau": 0.2, "policy.model.hidden_sizes": [16]}
    policy = learned(algorithm, *env, 500, settings | ({"policy.learn.alpha": 0} if algorithm == "cql" else {}))
    assert policy.value(np.ones(1)) == pytest.approx(value, abs=tolerance)


@pytest.mark.parametrize(
    ("algorithm", "obs", "action"),
    [cell(each, obs, "Box") for each in OFFLINE for obs in OBSERVATIONS] + [("bc", "Box", each) for each in ACTIONS],
)
def test_each_cell_learns_from_data(algorithm, obs, action):
    """BC from the best actions. The others from those and twice as many that are the other bit's best."""
    env, rows = Echo(obs, action), []
    for seed in range(60):
        seen = env.reset(seed=seed)[0]
        bit = env.bit ^ (algorithm != "bc" and seed % 3 > 0)
        chosen = gym.spaces.unflatten(env.action_space, gym.spaces.flatten(env.action_space, env.best(bit)))
        rows.append((seen, chosen, env.step(chosen)[1]))
    seen, chosen, rewards = zip(*rows, strict=True)
    columns = {
        name: gym.vector.utils.concatenate(space, items, gym.vector.utils.create_empty_array(space, 60))
        for name, space, items in [("obs", env.observation_space, seen), ("action", env.action_space, chosen)]
    }
    save_dataset("echo.npz", load_dataset(columns | dict(rewards=rewards, terminals=[True] * 60)))
    settings = {"dataset": "echo.npz", "policy.learn.lr": 3e-3, "policy.learn.batch_size": 16}
    own = {"iql": dict(beta=10, tau=0.2), "cql": dict(alpha=0.1, penalty_weight=0.05, penalty_samples=2)}
    settings |= {f"policy.learn.{key}": each for key, each in own.get(algorithm, {}).items()}
    assert_echoes(
        learned(algorithm, ECHO, dict(obs=obs, action=action), 300 if algorithm == "cql" else 150, settings),
        obs=obs,
        action=action,
    )


@pytest.mark.parametrize("where", ["obs", "info"])
def test_bc_heeds_the_masks_of_its_data(where):
    class Highest(Scripted):
        def collect(self, obs, **kwargs):
            masks = np.array([each.ravel() for each in env.get_attr("mask")], bool)
            return {"action": (masks * np.arange(1, 6)).argmax(1), "action_mask": masks}

    kwargs = dict(where=where, length=1)
    env = make_env_manager(cfg := config("ppo", {"env.id": LEGAL, "env.kwargs": kwargs}))
    run(StepCollector(cfg, Highest(), env), offline_data_saver("legal.npz"), steps=2)
    policy = learned("bc", LEGAL, kwargs, 100, {"dataset": "legal.npz"})
    assert all(action == np.flatnonzero(mask).max() for [(_, mask, action, _)] in play(policy, LEGAL, kwargs, 30))


def test_demonstrations_leave_online_rows_their_masks_and_memory_and_are_clipped_alike():
    demonstrations = d4rl(rewards=np.full(7, 100.0), actions=np.zeros((7, 1)))
    settings = {"env.id": LEGAL, "replay.members": [dict(load=demonstrations, share=0.5)], "policy.reward_clip": 2}
    cfg = config("dqn", settings | {"policy.model.recurrent": "gru", "policy.learn.batch_size": 8})
    env = make_env_manager(cfg)
    buffer = ReplayBuffer.from_config(cfg, env.observation_space, env.action_space)
    for ctx in run(StepCollector(cfg, policy := policy_for(cfg), env), steps=5):
        buffer.extend(ctx.trajectories, ctx.trajectory_end_idx)
    sample = buffer.sample(8)
    online, shown = sample[sample.member == 0], sample[sample.member == 1]
    assert ((online.action_mask.sum(1) == 2).all(), online.state.any(), shown.state.any()) == (True, True, False)
    assert (set(shown.reward.tolist()), policy.learn(sample)["loss"] < 10) == ({2}, True)
    with pytest.raises(ConfigError, match="'observations' has rows of shape"):
        trained("dqn", {"replay.load": demonstrations})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(observations=np.full((7, 1), 0.5)), "row 0 of the column 'observations' does not fit uint8"),
        (dict(actions=np.arange(7)), "row 2 of the column 'actions' is not in Discrete"),
        (dict(action_masks=np.ones((7, 3))), "action_masks' must have 2 flags a row"),
        (dict(action_masks=np.tile([0, 1], (7, 1))), "row 0 of 'actions' is one that 'action_masks' rules out"),
    ],
)
def test_values_that_the_env_could_not_have_given_are_refused(changes, message):
    with pytest.raises(ConfigError, match=message):
        load_dataset(d4rl(**changes), gym.spaces.Box(0, 255, (1,), np.uint8), gym.spaces.Discrete(2))


def test_actions_beyond_their_bounds_are_clipped_with_a_warning(caplog):
    rows = load_dataset(d4rl(actions=np.full((7, 1), 5.0)), None, gym.spaces.Box(-2, 2, (1,)))
    assert (rows.action.unique().tolist(), "up to 3 outside" in caplog.text) == ([2], True)


def test_a_stored_dataset_of_format_1_opens_whole():
    rows = load_dataset(ROOT / "tests/stored/dataset_format_1/steps.npz")
    assert (rows.obs.t[:, 0].tolist(), rows.next_obs.deep.bit.tolist()) == ([0, 1, 2, 3], [1, 0, 1, 0])
    assert (rows.action.tolist(), rows.reward.tolist()) == ([0, 1, 1, 0], [0, 1, 2, 3])
    assert (rows.terminated.tolist(), rows.truncated.tolist()) == ([0, 1, 0, 0], [0, 0, 0, 1])
    assert rows.action_mask.tolist() == [[1, 0], [0, 1], [1, 1], [1, 0]]
