import gymnasium as gym
import numpy as np
import pytest
import torch

from middleware import EpisodeCollector, hindsight_relabeler
from pipeline import ConfigError, UsageError
from pipeline.envs import SerialEnvManager, make_env_manager
from pipeline.envs.bitflip import BitFlip
from tests.support.helpers import config, run, trained
from tests.support.learning import learned, returns
from tests.support.suite_envs import Walk

BITFLIP = "pipeline.envs.bitflip:BitFlip-v0"


@pytest.mark.parametrize("manager", ["serial", "parallel", "async", "vector"])
def test_each_piece_ends_where_it_first_reaches_its_new_goal(manager):
    env = {"env.id": BITFLIP, "env.kwargs.bits": 6, "env.type": manager, "env.num_envs": 2}
    cfg = config("dqn", env | {"policy.collect.n_episode": 3, "hindsight.goals": 5})
    env = make_env_manager(cfg)
    [ctx] = run(EpisodeCollector(cfg, None, env), hindsight_relabeler(cfg, env))
    real, pieces = ctx.episodes[:3], ctx.episodes[3:]
    assert len(pieces) == 15
    for number, piece in enumerate(pieces):
        source, goal = real[number // 5][: len(piece)], piece.next_obs.achieved_goal[-1]
        assert torch.equal(piece.obs.observation, source.obs.observation)
        assert torch.equal(piece.action, source.action)
        assert (piece.obs.desired_goal == goal).all()
        assert (piece.next_obs.desired_goal == goal).all()
        assert piece.reward.tolist() == piece.terminated.tolist() == [0] * (len(piece) - 1) + [1]
    for episode in real:
        assert torch.equal(episode.reward > 0, (episode.next_obs.achieved_goal == episode.obs.desired_goal).all(1))


@pytest.mark.long
def test_it_solves_what_plain_dqn_does_not():
    settings = {"policy.gamma": 0.8, "policy.model.hidden_sizes": [128], "policy.learn.batch_size": 128}
    settings |= {"policy.learn.lr": 3e-3, "policy.eps": 0.2, "policy.collect.n_sample": 8}
    plain, relabelled = (
        np.mean(returns(learned("dqn", BITFLIP, dict(bits=9), 12_000, settings | more), BITFLIP, dict(bits=9), 100))
        for more in ({}, {"hindsight": {}})
    )
    assert (plain < 0.2, relabelled > 0.9) == (True, True), (plain, relabelled)


def test_an_env_without_goals_is_refused():
    with pytest.raises(ConfigError, match="hindsight: this needs Dict observations with achieved_goal"):
        trained("dqn", {"hindsight": {}})


@pytest.mark.parametrize("ends", [True, False])
def test_without_compute_terminated_a_goal_ends_a_piece_if_it_ends_real_episodes(ends):
    class Plain(gym.Wrapper):
        def has_wrapper_attr(self, name):
            return False

        def step(self, action):
            obs, reward, terminated, _, info = self.env.step(action)
            return obs, reward, terminated and ends, self.env._steps >= 2, info

    env = SerialEnvManager([lambda: Plain(BitFlip(2))])
    cfg = config("dqn", {"policy.collect.n_episode": 20, "hindsight.goals": 1})
    [ctx] = run(EpisodeCollector(cfg, None, env), hindsight_relabeler(cfg, env))
    assert {(piece.reward[-1].item(), piece.terminated[-1].item()) for piece in ctx.episodes[20:]} == {(1, ends)}


def test_stacked_goals_are_refused():
    with pytest.raises(UsageError, match="Leave out frame_stack"):
        trained("dqn", {"env.id": BITFLIP, "hindsight": {}, "policy.connectors.env_to_model": ["frame_stack"]})


def walks(manager="serial", steps=1, **kwargs):
    """The relabelled pieces of one episode an iteration, and the calls of goal functions up to each."""
    env = {"env.id": Walk, "env.kwargs": kwargs, "env.type": manager, "env.num_envs": 1}
    cfg = config("dqn", env | {"policy.collect.n_episode": 1, "hindsight.goals": 30})
    env, calls = make_env_manager(cfg), []
    seen = run(
        *(EpisodeCollector(cfg, None, env), hindsight_relabeler(cfg, env)),
        lambda ctx: calls.extend(env.get_attr("calls")),
        steps=steps,
    )
    return [piece for ctx in seen for piece in ctx.episodes[1:]], calls


@pytest.mark.parametrize("manager", ["serial", "vector"])
@pytest.mark.parametrize("for_batches", ["rows", "only", "scalar", "broadcast", "columns", "raises"])
def test_goal_functions_that_get_batches_wrong_are_asked_row_by_row(for_batches, manager):
    pieces, _ = walks(manager, for_batches=for_batches)
    assert {len(piece) for piece in pieces} == {1, 2, 3, 4, 5}
    for piece in pieces:  # The reward is minus the distance that is left.
        assert piece.reward.tolist() == list(range(1 - len(piece), 1))
        assert (piece.terminated.tolist(), piece.truncated.any()) == ([False] * (len(piece) - 1) + [True], False)


def test_goal_functions_that_get_batches_right_are_soon_asked_for_few_single_rows():
    _, calls = walks(steps=6)
    assert calls[-1] - calls[-2] <= 2 * (1 + 4)  # Two functions, each for the batch and for four rows.


def test_a_piece_is_cut_where_compute_truncated_says():
    pieces, _ = walks(for_batches="scalar", gives_up_within=1.5)
    ends = {(piece.reward[-1].item(), piece.terminated[-1].item(), piece.truncated[-1].item()) for piece in pieces}
    assert ends == {(-1, False, True), (0, True, False)}  # The latter have one step, which is at the goal.
