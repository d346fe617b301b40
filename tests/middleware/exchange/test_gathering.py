"""How the leader gathers batches from the collectors, in both modes."""

import numpy as np
import pytest

from tests.support.launcher import PROBE, InProcessLauncher, assert_episodes_are_unbroken, notes

launch = InProcessLauncher()


@pytest.mark.long
def test_asynchronous_weights_arrive_whole_and_within_the_lag():
    own = "cluster.collectors=[{custom: {sleep: 0}}, {custom: {sleep: 0.2}}]"  # Over three iterations.
    launch(PROBE, "cluster.mode=async", "cluster.max_lag=3", own, "max_env_step=320")
    batches = notes(0, "obs")
    for version, batch in enumerate(batches, 1):
        lows, highs = np.array(batch["seen"]).T
        assert (len(lows), (lows == highs).all(), version - lows.min()) == (8, True, batch["lag"])
    assert max(batch["lag"] for batch in batches) == 3
    assert [0, 0] in [batch["ranks"] for batch in batches]  # The quick one does not wait for the slow one.
    assert_episodes_are_unbroken(batches)


@pytest.mark.long
def test_stragglers_are_cut_short_and_collectors_have_settings_of_their_own():
    slow = "{custom: {sleep: 0.1}, env: {num_envs: 1, kwargs: {length: 50}}, policy: {collect: {n_sample: 9}}}"
    launch(PROBE, "cluster.preemptive_threshold=0.5", f"cluster.collectors=[{{}}, {slow}]", "max_env_step=40")
    first, *later = batches = notes(0, "obs")
    assert (first["end_idx"], [notes(node, "pid")[0]["length"] for node in (1, 2)]) == ([1, 3, 12], [5, 50])
    assert all(batch["end_idx"][1] == 3 < batch["end_idx"][2] < 12 for batch in later)
    assert_episodes_are_unbroken(batches)


@pytest.mark.long
def test_finish_on_a_collector_reaches_every_node():
    launch(PROBE, "custom.fault=finish")
    assert ([notes(node, "roles")[0]["finish"] for node in range(3)], len(notes(0, "obs"))) == ([True] * 3, 3)


@pytest.mark.long
def test_a_run_goes_on_without_a_collector_that_may_not_be_replaced():
    said = launch(PROBE, "custom.fault=SIGKILL", "cluster.max_restarts=0").stderr
    assert ("Going on without it" in said, notes(0, "obs")[-1]["end_idx"]) == (True, [1, 3, 3, 3])


@pytest.mark.long
def test_a_collector_whose_env_hangs_is_replaced():
    said = launch(PROBE, "custom.fault=hang", "cluster.timeout=6").stderr
    assert ("has been in one env step" in said, len(notes(0, "obs"))) == (True, 6)
