import pytest

from middleware import PPOFStepCollector, whole_episodes
from middleware.transform import episodes
from pipeline import TrainingError
from tests.support.helpers import Scripted, counters, run


def test_a_long_episode_that_arrives_step_by_step_is_held_in_few_pieces_and_delivered_whole():
    holder, held = whole_episodes(), []

    def count(ctx):
        held.append(len(holder.state_dict()["unfinished"].get(0, ())))

    seen = run(PPOFStepCollector(0, Scripted(), counters(300), 1), holder, count, steps=300)
    assert held[298] == 1 + 299 - 256
    assert seen[-1].episodes[0].obs[:, 2].tolist() == list(range(300))


def test_an_episode_that_never_ends_is_refused_with_the_fix(monkeypatch):
    monkeypatch.setattr(episodes, "LONGEST_EPISODE", 1000)
    with pytest.raises(TrainingError, match=r"After 1,200 steps.*env\.max_episode_steps"):
        run(PPOFStepCollector(0, Scripted(), counters(10**9), 300), whole_episodes(), steps=9)
