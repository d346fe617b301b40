"""Several learners that share each update."""

import numpy as np
import pytest

from pipeline import load_policy
from tests.support.helpers import long_case
from tests.support.launcher import InProcessLauncher, notes, summary, with_recipe

launch = InProcessLauncher()


@pytest.mark.parametrize(
    ("algorithm", "overrides"),
    [
        long_case("ppo", {"policy.model.network": "tests.support.networks:OwnActorCritic"}),
        long_case("sac", {"replay.sampler": "prioritized", "policy.collect.n_sample": 2}),
    ],
)
def test_several_learners_stay_identical_also_after_a_resume(algorithm, overrides):
    launch(source := with_recipe(algorithm, overrides), "--learners=2", collectors=1)
    budget = summary()["env_step"]
    assert launch.rlpipe("resume", "run", f"max_env_step={budget + 10}").returncode == 0, source
    first, second = ([each["weights"] for each in notes(node, "weights")] for node in range(2))
    assert (first == second, len(set(first)) == len(first) > 4) == (True, True)


@pytest.mark.long
def test_two_learners_make_the_update_that_one_would_and_collectors_have_their_own_seeds():
    source = with_recipe("dqn", {"fused": False, "max_env_step": 140, "replay.sampler": "prioritized"})
    for learners in (2, 1):
        launch(source, f"--learners={learners}", f"run_dir=run{learners}")
        if learners == 2:
            assert notes(2, "first")[0]["first"] != notes(3, "first")[0]["first"]
    one, two = (load_policy(each).state_dict() for each in ("run1", "run2"))
    assert all(np.allclose(one[name], two[name], atol=1e-5) for name in one)
