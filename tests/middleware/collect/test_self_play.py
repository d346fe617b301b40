"""Self-play against a pool of past versions."""

import numpy as np
import pytest
import torch

from middleware import BattleCollector, OpponentPool
from pipeline import ConfigError, Role, declare
from pipeline.envs import make_env_manager
from pipeline.policies import make_policy
from pipeline.trained.run_evaluation import score_run
from tests.support.game_envs import HighCard
from tests.support.helpers import config, long_case, run, trained
from tests.support.learning import learned

GAME = "tests.support.game_envs:HighCard"


@pytest.mark.parametrize(
    ("algorithm", "where", "overrides"),
    [("ppo", "obs", {}), long_case("dqn", "info", {}), long_case("ppo", "info", {"policy.model.recurrent": "gru"})],
)
@pytest.mark.long
def test_the_highest_card_is_learned(algorithm, where, overrides):
    settings = {"self_play": dict(every=300, pool_size=3), "policy.gamma": 0.1, "eval.every": 3000}
    policy, game = learned(algorithm, GAME, dict(where=where), 3000, settings | overrides), HighCard(where)
    for seed in range(20):
        obs, infos = game.reset(seed)
        policy.reset()
        card = policy.act(obs["north"], mask=infos["north"].get("action_mask"), agent="north")
        assert card == np.flatnonzero(game.hands["north"]).max()


def test_opponents_are_the_kept_versions_and_hold_for_an_episode():
    env = {"env.id": "tests.support.game_envs:Relay", "env.kwargs.lengths": [3, 3], "env.num_envs": 40}
    cfg = config(
        "ppo", env | {"policy.collect.n_sample": 120, "self_play": dict(every=120, pool_size=2, latest_share=0)}
    )
    seen = make_env_manager(cfg, evaluation=True)
    policy = make_policy(cfg, seen.observation_space, seen.action_space)
    pool, replies, plan = OpponentPool(cfg, policy), [], [1, 0, 0, 1, 1]

    @declare(role=Role.LEARNER)
    def commit_to_an_action(ctx):
        policy.model.actor[-1].bias.data.copy_(99 * torch.eye(2)[plan[ctx.total_step]])

    note = declare(role=Role.COLLECTOR)(lambda ctx: replies.append(ctx.action["opponent"].copy()))
    collector = BattleCollector(cfg, policy, make_env_manager(cfg), pool, between=[note])
    batches = [ctx.trajectories for ctx in run(commit_to_an_action, collector, pool, steps=5)]
    rounds = np.reshape(replies, (5, 3, 40))
    assert [set(each.ravel().tolist()) for each in rounds] == [{1}, {1}, {0, 1}, {0}, {0, 1}]
    assert (rounds == rounds[:, :1]).all()
    assert [set(batch.action.tolist()) for batch in batches] == [{each} for each in plan]
    last = batches[-1]
    assert set(last.obs[:, 0].tolist()) == {0, 1}  # It takes either seat, and gets that seat's rewards.
    assert torch.equal(last.reward, (last.obs[:, 0] + last.obs[:, 2]) % 2)


@pytest.mark.parametrize("env", [{"env.id": "tests.support.game_envs:Unlike"}, {"env.kwargs.lengths": [1, 1, 1]}])
def test_other_than_two_like_players_are_refused(env):
    with pytest.raises(ConfigError, match="self_play: this takes two agents with the same spaces"):
        trained("ppo", {"env.id": "tests.support.game_envs:Relay", "self_play": {}} | env)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.long
def test_a_turn_based_game_is_played_by_its_rules():
    game = {"env.id": "pettingzoo.classic:tictactoe_v3", "self_play": dict(every=2000), "max_env_step": 8000}
    settings = {"policy.collect.n_sample": 256, "policy.learn.batch_size": 256, "policy.learn.lr": 1e-2}
    outcomes = score_run(trained("ppo", game | settings | {"policy.learn.epochs": 4}), 200, 0)
    assert (set(outcomes) <= {-1, 0, 1}, np.mean(outcomes) > 0.3) == (True, True)  # Random play averages 0.
