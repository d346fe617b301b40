"""What a manager keeps of endless episodes is bounded."""

import tracemalloc
from contextlib import closing

import numpy as np
import pytest

from middleware import EpisodeCollector
from pipeline import TrainingError
from pipeline.envs import make_env_manager
from tests.support.evaluation_envs import HERE
from tests.support.helpers import config, counters, run

# An action takes 400 bytes, so each of the 4 envs has room for 0.16 MB / 4 / 400 B = 100 steps.
SMALL = {"env.num_envs": 4, "env.kwargs.width": 100, "env.journal_mb": 0.16}
ACTIONS = np.random.default_rng(0).uniform(-1, 1, (1000, 4, 100)).astype(np.float32)


def manager(name, overrides=None):
    return closing(make_env_manager(config("sac", SMALL | {"env.id": f"{HERE}:{name}"} | (overrides or {}))))


def after_resume(name, steps, overrides=None):
    """Return the journal's actions, and whether a restored manager goes on as the first one does."""
    with manager(name, overrides) as env, manager(name, overrides) as resumed:
        for actions in ACTIONS[:steps]:
            env.step(actions)
        resumed.load_state_dict(state := env.state_dict())
        resumed.load_state_dict(resumed.state_dict())
        is_exact = all((env.step(each).obs == resumed.step(each).obs).all() for each in ACTIONS[:50])
    first = state["episodes"]["runners"][0]
    return first and len(first["journal"]["actions"]), is_exact


def test_an_episode_within_the_limit_resumes_and_a_longer_one_names_it(caplog):
    assert (after_resume("Endless", 100), caplog.text) == ((100, True), "")
    assert after_resume("Endless", 101) == (None, False)
    assert caplog.text.count("outgrown the resume journal, which holds env.journal_mb=0.16 MB for all envs") == 1


@pytest.mark.parametrize("name", ["Endless", "SavesItself"])
def test_memory_stays_near_the_limit(name):
    with manager(name) as env:
        env.launch()
        tracemalloc.start()
        for actions in ACTIONS[:400]:
            env.step(actions)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 1.5 * 0.16e6


def test_an_env_that_saves_its_state_needs_only_its_latest_actions(caplog):
    # Blocks have 16 steps. A whole one stays, and after it come 300 % 16 = 12, or 40 % 16 = 8.
    assert after_resume("SavesItself", 300, {"env.max_episode_steps": 320}) == (28, True)
    assert after_resume("SaysItSavesItself", 40) == (24, True)
    assert caplog.text == ""


def test_a_state_dict_that_lacks_something_is_found_out(caplog):
    assert after_resume("SavesTooLittle", 90) == (90, True)
    assert after_resume("SavesTooLittle", 300) == (28, False)
    assert "start new episodes" in caplog.text


def test_a_collector_of_episodes_gives_up_on_one_that_never_ends(monkeypatch):
    monkeypatch.setattr("middleware.collect.transitions.LONGEST_EPISODE", 64)
    with pytest.raises(TrainingError, match=r"After 64 steps.*env\.max_episode_steps"):
        run(EpisodeCollector(config("dqn"), None, counters(10**9)))
