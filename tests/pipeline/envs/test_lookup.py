"""`env.id` takes a class or a factory that was never registered."""

from contextlib import closing
from functools import partial

import gymnasium as gym
import pytest

from pipeline import ConfigError
from pipeline.envs import make_env_manager
from tests.support.game_envs import Relay
from tests.support.helpers import config, long_case
from tests.support.toy_envs import Counter, Sized


class CartPole(Counter):
    """Has the name of one of Gymnasium's envs."""


class Maze(Counter):
    pass


def manager(env, algorithm="ppo", **keys):
    overrides = {"env.id": env} | {f"env.{key}": value for key, value in keys.items()}
    return closing(make_env_manager(config(algorithm, overrides)))


def episode_length(env):
    return next(steps for steps in range(1, 99) if env.step([0] * env.env_num).done.any())


@pytest.mark.parametrize("kind", ["serial", "vector", long_case("parallel")])
def test_a_local_class_is_built_with_the_kwargs(kind):
    class Local(Counter):
        pass

    with manager(Local, type=kind, kwargs={"length": 7}) as env:
        assert episode_length(env) == 7


@pytest.mark.parametrize("given", [partial(Counter, 9), lambda: Counter(9)])
def test_a_factory_gets_the_time_limit(given):
    with manager(given) as whole, manager(given, max_episode_steps=4) as cut:
        assert (episode_length(whole), episode_length(cut)) == (9, 4)


def test_a_module_names_a_class_that_it_does_not_register():
    assert "Sized-v0" not in gym.registry
    with manager("tests.support.toy_envs:Sized", kwargs={"size": 6}) as env:
        assert env.observation_space == Sized(6).observation_space


def test_a_class_is_not_mistaken_for_gymnasiums_env_of_that_name():
    with manager(CartPole) as env:
        assert env.observation_space == Counter().observation_space


def test_a_name_that_its_own_module_registers_still_means_the_newest_version(monkeypatch):
    spec = gym.envs.registration.EnvSpec("Maze-v1", Maze, max_episode_steps=2, kwargs={"length": 9})
    monkeypatch.setitem(gym.registry, "Maze-v1", spec)
    with manager(f"{__name__}:Maze") as env:
        assert episode_length(env) == 2


@pytest.mark.parametrize(("given", "agents"), [(Relay, 2), (lambda: Relay((1, 2, 3)), 3)])
def test_pettingzoo_takes_a_class_or_a_factory(given, agents):
    with manager(given, "ippo") as env:
        assert len(env.action_space) == agents


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (Counter(), "Pass the class, or a function"),
        (lambda only=Counter(): only, "the same env each time"),  # noqa: B008
        (Relay, "takes policy.type=ippo"),
        (lambda: None, "gives a NoneType, which is not a Gymnasium env"),
        (lambda: gym.make_vec("CartPole-v1", 2), "set env.num_envs"),
        (lambda size: Counter(size), "env.kwargs.*'size'"),
        ("__main__:Acrobot", "Acrobot was defined in a script or notebook that this process has not run"),
    ],
)
def test_what_builds_no_env_is_named(given, message):
    with pytest.raises(ConfigError, match=message), manager(given, num_envs=2) as env:
        env.launch()
