from contextlib import closing
from functools import partial
from pathlib import Path

import pytest

from middleware import PPOFStepCollector
from pipeline import ConfigError, UsageError
from pipeline.envs import AsyncEnvManager, make_env_manager
from tests.support.helpers import Scripted, config, run
from tests.support.managers import lanes
from tests.support.toy_envs import Gated, Sized


def gated(count, **options):
    """Env i steps only once the file `i` exists."""
    return AsyncEnvManager(
        [partial(Gated, Path(str(env)).resolve(), length=99, env_id=env) for env in range(count)], **options
    )


@pytest.mark.parametrize("backend", ["multiprocessing", "threading", "asyncio"])
def test_the_first_envs_that_are_ready_come_first_and_a_timeout_loses_nothing(backend):
    with closing(gated(2, backend=backend)) as env:
        env.send([0, 1])
        with pytest.raises(UsageError, match=r"envs \[1\] have a step under way"):
            env.send([0], env_ids=[1])
        Path("1").touch()
        with pytest.raises(TimeoutError):
            env.recv(min_get=2, timeout=0.3)
        timestep = env.recv()
        assert (timestep.env_id.tolist(), timestep.action.tolist(), timestep.obs.tolist()) == ([1], [1], [[1, 0, 1]])
        assert env.ready.env_id.tolist() == [1]
        with pytest.raises(UsageError, match="min_get"):
            env.recv(min_get=2)
        Path("0").touch()
        assert env.recv().env_id.tolist() == [0]
        env.send([1, 1])
        assert env.get_attr("t") == [2, 2], "a call waits for the steps, and leaves them to be received"
        assert [len(env.recv(max_get=1).env_id) for _ in range(2)] == [1, 1]


def test_a_stuck_env_does_not_hold_up_collection_and_its_step_keeps_what_it_was_sent_with():
    Path("1").touch()
    env = gated(2, backend="threading")

    def release(ctx):
        ctx.train_iter += 1
        if ctx.total_step == 1:
            Path("0").touch()
            env.get_attr("t")

    seen = run(PPOFStepCollector(0, Scripted(), env, 5), release, steps=3)
    assert [ctx.trajectory_end_idx for ctx in seen[:2]] == [[-1, 4]] * 2
    late = lanes(seen)[0][0]
    assert (late.obs.tolist(), late.next_obs.tolist(), late.note, late.collect_train_iter) == (
        [0, 0, 0],
        [0, 0, 1],
        100,
        0,
    )


@pytest.mark.parametrize("backend", ["multiprocessing", "threading"])
@pytest.mark.long
def test_stacking_of_observations_that_differ_in_shape(backend):
    def manager(sizes, **options):
        return AsyncEnvManager([partial(Sized, size) for size in sizes], backend=backend, min_get=2, **options)

    for stack in ("lazy", "maybe_dense"):
        with closing(manager([1, 2], stack=stack)) as env:
            assert [each.tolist() for each in env.step([0, 0]).obs] == [[1], [1, 1]]
    with closing(manager([2, 2], stack="maybe_dense")) as env:
        assert env.step([0, 0]).obs.shape == (2, 2)
    with closing(manager([2, 2], stack="lazy")) as env:
        assert isinstance(env.ready_obs, list)
        assert env.ready_obs.dense().shape == (2, 2)
    with pytest.raises(UsageError, match="Env 1 has the observation space"):
        manager([1, 2]).launch()
    with pytest.raises(UsageError, match="Env 1 has the observation space"):
        run(PPOFStepCollector(0, Scripted(), manager([1, 2], stack="lazy"), 4))
    with pytest.raises(ConfigError, match=r"env\.exchange"):
        manager([1, 2], stack="lazy", exchange="shm").launch()


def test_coroutine_envs_from_a_config_share_one_loop_and_take_wrappers():
    settings = dict(
        id="tests.support.toy_envs:Awaiting-v0", type="async", backend="asyncio", num_envs=3, max_episode_steps=2
    )
    env = make_env_manager(config("dqn", {"env": settings | {"wrappers": ["gymnasium.wrappers:TimeAwareObservation"]}}))
    assert env.call("thread_name") == ["rlpipe-env-loop"] * 3
    (ctx,) = run(PPOFStepCollector(0, Scripted(), env, 30))
    assert (set(ctx.episode_lengths), ctx.trajectories.obs.shape[1]) == ({2}, 4)
    with pytest.raises(ConfigError, match=r"env\.backend=asyncio"):
        make_env_manager(config("dqn", {"env.id": settings["id"]})).launch()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(type="serial", backend="threading"), r"env\.backend: env\.type=serial would ignore it"),
        (dict(type="parallel", stack="lazy"), r"env\.stack.*env\.type=async"),
        (dict(type="vector", envs_per_worker=2), "parallel or async"),
        (dict(type="async", backend="threading", exchange="shm"), r"env\.exchange.*multiprocessing"),
        (dict(type="async", backend="asyncio", envs_per_worker=2), r"env\.envs_per_worker.*multiprocessing"),
        (dict(type="async", min_get=2), r"env\.min_get"),
        (dict(per_env_kwargs=[{}, {}]), r"env\.per_env_kwargs"),
    ],
)
def test_an_option_that_would_have_no_effect_is_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        make_env_manager(config("dqn", {"env": {"id": "CartPole-v1"} | settings}))
