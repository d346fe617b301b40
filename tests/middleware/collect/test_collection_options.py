from functools import partial

import pytest
import torch

from middleware import (
    EpisodeCollector,
    PPOFStepCollector,
    StepCollector,
    compact_observations,
    concat_episodes,
    data_pusher,
    exploration_type,
    gae_estimator,
    pad_episodes,
    policy_versioner,
    postprocess,
    reset_each_iteration,
    store_on,
    truncate_cuts,
    whole_episodes,
    with_next_obs,
)
from pipeline import Batch, UsageError, WiringError
from pipeline.data.batch import to_arrays
from pipeline.envs import SerialEnvManager, make_env_manager
from pipeline.replay import ReplayBuffer
from tests.support.helpers import Scripted, config, counters, policy_for, run
from tests.support.toy_envs import Mutating


def steps(count, *lengths, **options):
    return PPOFStepCollector(0, Scripted(), counters(*lengths), count, **options)


def episodes(count, env):
    return EpisodeCollector(config("dqn", {"policy.collect.n_episode": count}), Scripted(), env)


def test_cuts_are_marked_truncated_and_the_env_goes_on():
    first, second = (ctx.trajectories for ctx in run(steps(4, 9, 2), truncate_cuts, steps=2))
    assert (first.obs[:, 2].tolist(), second.obs[:, 2].tolist()) == ([0, 1, 0, 1], [2, 3, 0, 1])
    assert (first.truncated.tolist(), first.done.tolist()) == ([False, True, False, False], [False, True] * 2)
    assert first.env_data_id[0] == second.env_data_id[0]


def test_a_reset_at_each_iteration_loses_no_step_of_an_episode_collector():
    env = counters(2, 9)
    seen = run(episodes(1, env), reset_each_iteration(env), steps=3)
    described = [
        (int(each.obs[0, 0]), each.obs[:, 2].tolist(), bool(each.truncated[-1]))
        for ctx in seen
        for each in ctx.episodes
    ]
    assert described == [(0, [0, 1], False), (1, [0, 1], True), (0, [0, 1], False)]


def test_trajectories_are_split_and_padded():
    data = run(steps(4, 3), pad_episodes)[0].train_data
    assert data.next_obs[:, :, 2].tolist() == [[1, 2, 3], [1, 0, 0]]
    assert data.mask.tolist() == [[True] * 3, [True, False, False]]


def test_episodes_are_padded_or_concatenated():
    padded = run(episodes(2, counters(2, 3)), pad_episodes)[0].train_data
    assert (padded.obs[:, :, 2].tolist(), padded.mask.int().tolist()) == (
        [[0, 1, 0], [0, 1, 2]],
        [[1, 1, 0], [1, 1, 1]],
    )
    joined = run(episodes(2, counters(2, 3)), concat_episodes)[0].train_data
    assert (joined.obs[:, 2].tolist(), joined.mask.tolist()) == ([0, 1, 0, 1, 2], [True] * 5)


@pytest.mark.parametrize("by_episode", [False, True])
def test_writing_to_a_buffer_by_rollout_or_by_whole_episode(by_episode):
    buffer, sizes = ReplayBuffer(100), []
    seen = run(
        steps(4, 3, 5),
        *[whole_episodes()] * by_episode,
        data_pusher(None, buffer),
        lambda ctx: sizes.append(len(buffer)),
        steps=4,
    )
    assert sizes == ([0, 3, 11, 11] if by_episode else [4, 8, 12, 16])
    if by_episode:
        assert [each.obs[:, 2].tolist() for each in seen[2].episodes] == [[0, 1, 2], [0, 1, 2, 3, 4]]


def test_fragments_never_pass_as_whole_episodes():
    with pytest.raises(UsageError, match="before truncate_cuts"):
        run(steps(2, 9), truncate_cuts, whole_episodes(), steps=2)


def test_postprocess_and_the_storage_device():
    def double(batch):
        return Batch({**batch, "reward": 2 * batch.reward, "_scratch": batch.reward})

    batch = run(steps(2, 9), postprocess(double))[0].trajectories
    assert (batch.reward.tolist(), "_scratch" in batch) == ([2, 2], False)
    (episode,) = run(episodes(1, counters(2)), postprocess(double), store_on("meta"))[0].episodes
    assert {column.device.type for column in episode.values()} == {"meta"}


def test_a_policy_of_ones_own_gets_its_input_on_its_device():
    policy, devices = Scripted(), []
    policy.device, policy.collect = "meta", lambda obs: devices.append(obs.device.type) or [0]
    assert run(PPOFStepCollector(0, policy, counters(2), 1))[0].trajectories.obs.device.type == "cpu"
    assert devices == ["meta"]


@pytest.mark.parametrize("algorithm", ["ppo", "dqn", "sac"])
def test_exploration_type_chooses_between_sampled_and_greedy_actions(algorithm):
    cfg = config(algorithm, {"policy.collect.n_sample": 200} | ({"policy.eps": 0.5} if algorithm == "dqn" else {}))
    policy = policy_for(cfg)
    for kind in ("greedy", "sample"):
        batch = run(exploration_type(kind), StepCollector(cfg, policy, make_env_manager(cfg)))[0].trajectories
        assert torch.allclose(batch.action, policy.greedy(batch.obs).action, atol=1e-5) == (kind == "greedy")


def test_a_policy_factory_is_called_once_and_only_when_collection_starts():
    built = []
    collector = PPOFStepCollector(0, lambda: built.append(Scripted()) or built[-1], counters(2), 4)
    assert built == []
    run(collector)
    assert [policy.resets for policy in built] == [[[0], [0]]]
    assert run(PPOFStepCollector(0, Scripted, counters(2), 1))[0].trajectories.note.tolist() == [100]


def test_policy_versions_rise_by_one_for_each_round_of_learning():
    def learn(ctx):
        ctx.train_iter += 20 * (ctx.total_step % 2)

    seen = run(steps(2, 9, between=[policy_versioner()]), learn, steps=5)
    assert [ctx.trajectories.policy_version.tolist() for ctx in seen] == [[0, 0], [0, 0], [1, 1], [1, 1], [2, 2]]
    with pytest.raises(WiringError, match="move PPOFStepCollector"):
        run(policy_versioner(), steps(2, 9))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # From torch's compiler, when it is imported.
@pytest.mark.long
def test_a_compiled_policy_acts_the_same_and_sees_new_weights():
    graphs = []
    cfg = config("ppo", {"fused": False})
    plain, compiled = policy_for(cfg), policy_for(cfg)
    compiled.compile(backend=lambda graph, inputs: graphs.append(graph) or graph)
    obs = torch.randn(8, 4)
    for _ in range(2):
        torch.testing.assert_close(dict(compiled.collect(obs)), dict(plain.collect(obs)))
        for policy in (plain, compiled):
            policy.optimizer.weights.mul_(2)
    assert len(graphs) == 1


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("by_episode", [False, True])
def test_compact_observations_keep_every_final_one(nested, by_episode):
    def collector():
        env = SerialEnvManager([partial(Mutating, nested, length=length, end="truncated") for length in (3, 4)])
        return episodes(3, env) if by_episode else PPOFStepCollector(0, Scripted(), env, 10)

    (plain,), (compact,) = run(collector()), run(collector(), compact_observations)
    assert len(compact.final_obs) == (3 if by_episode else 4)
    pairs = (
        zip(plain.episodes, compact.episodes, strict=True)
        if by_episode
        else [(plain.trajectories, compact.trajectories)]
    )
    for whole, small in pairs:
        assert "next_obs" not in small
        torch.testing.assert_close(to_arrays(with_next_obs(compact, small)), to_arrays(whole))


def test_advantages_and_replay_work_on_compact_batches():
    cfg = config("ppo", {"env.max_episode_steps": 5})
    results = []
    for extra in ([], [compact_observations]):
        policy, buffer = policy_for(cfg), ReplayBuffer(999)
        collector = StepCollector(cfg, policy, make_env_manager(cfg))
        (ctx,) = run(collector, *extra, gae_estimator(cfg, policy), data_pusher(cfg, buffer))
        results.append((ctx.train_data.adv, buffer.sample(99).next_obs))
    torch.testing.assert_close(*results, atol=0, rtol=0)
