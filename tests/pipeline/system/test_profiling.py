import time

import gymnasium as gym
import pytest

from middleware import StepCollector, online_logger, trainer
from pipeline import OnlineRLContext, declare, load_policy, task
from pipeline.envs import EnvManager, SerialEnvManager
from pipeline.system.profiling import profile
from tests.support.helpers import Scripted, config, same_tensors, trained


def table(text):
    header, *rows = text[text.index("Seconds") :].partition("\n\n")[0].splitlines()
    assert header.split() == ["Seconds", "share", "total", "env", "inference", "update", "other"]
    cells = [row.rsplit(maxsplit=6) for row in rows]
    return {name: [0 if each == "-" else float(each) for each in seconds] for name, _, *seconds in cells}


class SlowEnv(gym.Wrapper):
    def step(self, action):
        time.sleep(0.01)
        return self.env.step(action)


class SlowPolicy(Scripted):
    def collect(self, obs, **kwargs):
        time.sleep(0.02)
        return super().collect(obs)

    def learn(self, batch):
        time.sleep(0.03)


@declare(writes=["train_data"])
def around(ctx):
    ctx.train_data = 1
    time.sleep(0.04)
    yield
    time.sleep(0.05)


class AtTheEnd:
    def __call__(self, ctx):
        pass

    def on_iteration_end(self, ctx):
        time.sleep(0.06)


def test_each_second_is_booked_once_and_where_it_was_spent(capsys):
    cfg, policy, step = config("ppo", {"profile": True, "policy.collect.n_sample": 1}), SlowPolicy(), EnvManager.step
    began = time.perf_counter()
    with task.start(ctx=OnlineRLContext()):
        env = SerialEnvManager([lambda: SlowEnv(gym.make("CartPole-v1"))])
        for each in (around, StepCollector(cfg, policy, env), trainer(cfg, policy), AtTheEnd(), online_logger(cfg)):
            task.use(each)
        task.run(2)
    elapsed, rows = time.perf_counter() - began, table(capsys.readouterr().err)
    slept = {"StepCollector": [0.02, 0.04, 0], "trainer": [0, 0, 0.06], "around": [0, 0, 0], "AtTheEnd": [0, 0, 0]}
    for name, least in slept.items():
        assert all(found >= low if low else found == 0 for found, low in zip(rows[name][1:4], least, strict=True))
    assert (rows["around"][4] >= 0.18, rows["AtTheEnd"][4] >= 0.12) == (True, True)
    whole = rows.pop("all")[0]
    assert sum(row[0] for row in rows.values()) == pytest.approx(whole, abs=0.01)
    assert whole <= elapsed + 0.001
    assert EnvManager.step is step


def test_the_threads_of_parallel_book_to_its_row(capsys):
    cfg = config("ppo")
    with task.start(ctx=OnlineRLContext()):
        task.use(around).use(task.parallel(trainer(cfg, SlowPolicy())))
        profile(task)
        task.run(1)
    assert table(capsys.readouterr().err)["parallel"][3] >= 0.03


def test_a_profiled_recipe_prints_one_table_and_learns_the_same(capsys):
    plain = trained("dqn")
    assert "Seconds" not in capsys.readouterr().err
    profiled = trained("dqn", {"profile": True})
    assert table(capsys.readouterr().err)["OffPolicyLearner"][3] > 0
    assert same_tensors(load_policy(plain).state_dict(), load_policy(profiled).state_dict())
