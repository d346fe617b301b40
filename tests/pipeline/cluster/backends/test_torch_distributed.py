"""The torch backend, with real torchrun agents and real ranks."""

import subprocess
from contextlib import ExitStack

import pytest

from tests.support.clusters import LOOPBACK, torchrun, two_namespaces
from tests.support.launcher import PROBE, Launcher, assert_a_sound_run, assert_all_ended, notes


@pytest.mark.long
@pytest.mark.parametrize("apart", [False, True], ids=["loopback", "namespaces"])
def test_separate_torchrun_agents(apart):
    with ExitStack() as stack:
        try:
            one, other = stack.enter_context(two_namespaces()) if apart else (LOOPBACK, LOOPBACK)
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("this machine can't make network namespaces")
        results = torchrun(
            [one, other, other], ["launch", PROBE, "--collectors=2", "--backend=torch"], env=Launcher().env
        )
    assert [result.returncode for result in results] == [0] * 3, [result.stderr for result in results]
    assert_a_sound_run()


@pytest.mark.long
def test_on_torch_a_lost_rank_is_named_and_the_run_can_be_resumed():
    launch = Launcher("--backend=torch")
    assert "collector 1 (rank 2) has died" in launch(PROBE, "custom.fault=SIGKILL", code=1).stderr
    assert_all_ended()
    assert launch.rlpipe("resume", "run").returncode == 0
    assert [batch["seen"][0][0] for batch in notes(0, "obs")] == [1, 2, 3, 4, 5, 6]
