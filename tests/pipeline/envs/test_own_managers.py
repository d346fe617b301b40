"""Users' env managers, named by `env.type`."""

from contextlib import closing

import numpy as np
import pytest

from middleware import StepCollector
from pipeline import ConfigError, UsageError, load_config
from pipeline.data.batch import to_arrays
from pipeline.envs import EnvError, ParallelEnvManager, VectorEnvManager, make_env_manager
from pipeline.experiments.parallelism import runs_that_fit
from pipeline.plots.play import record_video
from pipeline.trained.run_evaluation import score_run
from pipeline.training import resume_run
from tests.support.helpers import config, run, trained
from tests.support.own_parts import HERE, InTurn, Paying, SavingCartPoles
from tests.support.resumable import assert_resumes_exactly, crashed, resumable

CARTPOLES = {"env.id": "CartPole-v1", "env.kwargs": {}, "env.num_envs": 2}


def test_a_subclass_gets_its_own_keys_and_its_parents():
    cfg = load_config(config("ppo", CARTPOLES), [f"env.type={HERE}:Paying", "env.bonus=2", "env.max_restarts=1"])
    with closing(make_env_manager(cfg)) as env:
        assert [env.step([0, 0]).reward[0] for _ in range(3)] == [1, 1, 3]
    assert config("ppo", {"env.type": Paying}).env.bonus == 0
    assert "bonus" not in load_config(cfg, ["env.type=serial"]).env


def test_a_subclass_is_built_and_counted_as_its_parent():
    class Vectors(VectorEnvManager):
        pass

    class Workers(ParallelEnvManager):
        pass

    with closing(make_env_manager(config("ppo", CARTPOLES | {"env.type": Vectors}))) as env:
        assert (type(env), env.step([0, 1]).reward.tolist()) == (Vectors, [1, 1])
    assert runs_that_fit(config("ppo", CARTPOLES | {"env.type": Workers}), 8) == 4
    assert config("ppo", {"env.type": VectorEnvManager}).env.type == "vector"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"env.type": Paying, "env.bonsu": 1}, r"env\.bonsu: .*Did you mean env\.bonus"),
        ({"env.type": Paying, "env.num_env": 1}, r"Did you mean env\.num_envs"),
        ({"env.type": Paying, "env.bonus": "much"}, r"env\.bonus: got 'much'"),
        ({"env.type": Paying, "env.min_get": 1}, r"would ignore it.*env\.type=async"),
        ({"env.type": InTurn, "env.max_restarts": 1}, r"env\.max_restarts: .*would ignore it"),
        ({"env.type": f"{HERE}:Recent"}, r"env\.type: .*not a subclass of pipeline\.envs\.EnvManager"),
        ({"env.type": "pipeline.envs:LockstepEnvManager"}, "defines close_envs, open_envs, reset_env, step_envs"),
    ],
)
def test_a_mistake_with_a_manager_of_ones_own_names_its_key(overrides, message):
    with pytest.raises(ConfigError, match=message):
        make_env_manager(config("ppo", overrides))


def test_a_lockstep_manager_collects_what_the_serial_one_does():
    def collected(kind):
        cfg = config("dqn", CARTPOLES | {"env.type": kind, "env.max_episode_steps": 15, "policy.collect.n_sample": 120})
        [ctx] = run(StepCollector(cfg, None, make_env_manager(cfg)))
        return to_arrays(ctx.trajectories), ctx.env_episode, ctx.episode_returns

    own = collected(InTurn)
    np.testing.assert_equal(own, collected("serial"))
    assert (own[0]["terminated"].any(), own[0]["truncated"].any()) == (True, True)


@pytest.mark.parametrize(
    ("result", "error", "message"),
    [
        ((np.full(4, np.nan), 0, False, False, {}), EnvError, r"Env 0 failed in step: obs\[0\] is NaN"),
        ((np.zeros(4), np.inf, False, False, {}), EnvError, "reward is inf"),
        ((np.zeros(4), 0, False, {}), UsageError, "step_envs must return"),
    ],
)
def test_a_lockstep_manager_refuses_bad_results(result, error, message):
    class Bad(InTurn):
        def step_envs(self, actions):
            return [result] * self.env_num

    with closing(make_env_manager(config("ppo", CARTPOLES | {"env.type": Bad}))) as env:
        assert env.get_attr("gravity", [1]) == [9.8]
        with pytest.raises(error, match=message):
            env.step([0, 0])


@pytest.mark.long
@pytest.mark.parametrize("settings", [{"env.type": Paying, "env.bonus": 2}, CARTPOLES | {"env.type": SavingCartPoles}])
def test_a_run_with_a_manager_of_ones_own_resumes_exactly(settings):
    assert_resumes_exactly(lambda: resumable("ppo", settings))


@pytest.mark.long
def test_a_lockstep_manager_that_saves_nothing_resumes_with_new_episodes(caplog):
    resume_run(crashed(resumable("ppo", {"env.type": InTurn, "max_env_step": 60, "eval.every": 0}), 45))
    assert "give the env manager save_envs and restore_envs" in caplog.text


@pytest.mark.long
def test_eval_and_play_use_the_manager_with_its_stored_options():
    run_dir = trained("ppo", CARTPOLES | {"env.type": Multiplying, "env.factor": 3, "env.max_episode_steps": 4})
    assert score_run(run_dir, 1, 0) == record_video(run_dir, "one.gif", 1, 0)[0] == [12]
    assert score_run(run_dir, 1, 0, overrides=["env.factor=5"]) == [20]


class Multiplying(InTurn):
    def __init__(self, env_fns, factor: int = 2):
        super().__init__(env_fns)
        self.factor = factor

    def step_envs(self, actions):
        return [(obs, reward * self.factor, *rest) for obs, reward, *rest in super().step_envs(actions)]
