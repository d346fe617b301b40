"""`rlpipe record`."""

from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from pipeline import UsageError, load_policy
from pipeline.cli.main import main
from pipeline.datasets import load_dataset
from pipeline.envs import EnvError
from pipeline.trained.demonstrations import record_demonstrations
from pipeline.trained.run_evaluation import score_run
from tests.support.helpers import long_case, metrics, trained, untrained_run
from tests.support.puzzle_envs import ECHO, LEGAL

COUNTER = {"env.id": "tests.support.toy_envs:Counter-v0"}  # It observes [env_id, episode, t].


def recorded(episodes, seed=0, file="demos.npz", **options):
    record_demonstrations("RUN", file, episodes, seed, **options)
    with np.load(file) as archive:
        return dict(archive)


@pytest.mark.parametrize(
    "manager",
    [{}, {"env.type": "async", "env.backend": "threading", "env.max_get": 1}, long_case({"env.type": "vector"})],
)
def test_it_writes_exactly_so_many_whole_episodes_with_their_ends(manager):
    envs = [{"env_id": 0, "length": 3}, {"env_id": 1, "length": 2, "end": "truncated"}]
    untrained_run("ppo", COUNTER | manager | {"env.num_envs": 2, "env.per_env_kwargs": envs})
    data = recorded(3)  # Two of the first env, and one of the second.
    assert data["observations"][:, 0].tolist() == [0, 0, 0, 0, 0, 0, 1, 1]
    assert data["observations"][:, 2].tolist() == [0, 1, 2, 0, 1, 2, 0, 1]
    assert data["next_observations"][:, 2].tolist() == [1, 2, 3, 1, 2, 3, 1, 2]
    assert (np.flatnonzero(data["terminals"]).tolist(), np.flatnonzero(data["timeouts"]).tolist()) == ([2, 5], [7])
    assert "action_masks" not in data


def test_observations_are_raw_and_actions_are_those_of_a_policy_with_a_frame_stack_and_an_rnn():
    stages = [{"type": "frame_stack", "frames": 3}, "normalize_observations"]
    untrained_run("ppo", {"policy.connectors.env_to_model": stages, "policy.model.recurrent": "gru", "seed": 1})
    data, policy = recorded(2, overrides=["env.max_episode_steps=12"]), load_policy("RUN")
    assert data["observations"].shape[1:] == (4,)
    for obs, action, is_last in zip(
        data["observations"], data["actions"], data["terminals"] | data["timeouts"], strict=True
    ):
        assert policy.act(obs) == action
        if is_last:
            policy.reset()


def test_the_episodes_are_those_that_eval_scores():
    untrained_run("sac", {"env.max_episode_steps": 4})
    np.testing.assert_allclose(recorded(3, 7)["rewards"].reshape(3, 4).sum(1), score_run("RUN", 3, 7), rtol=1e-5)


@pytest.mark.parametrize(("algorithm", "keys"), [("ppo", {}), ("dqn", {"policy.eps.end": 0.5})])
def test_sampling_follows_the_seed_also_on_an_env_without_chance(algorithm, keys, caplog):
    untrained_run(algorithm, COUNTER | keys | {"env.kwargs.length": 40})
    caplog.clear()
    first, again, other = (recorded(1, seed, f"{at}.npz", sample=True)["actions"] for at, seed in enumerate((0, 0, 1)))
    assert first.tolist() == again.tolist() != other.tolist()
    assert recorded(1, 0, "a.npz")["actions"].tolist() == recorded(1, 1, "b.npz")["actions"].tolist()
    assert not caplog.records


def test_masks_in_the_info_are_recorded_for_both_ends_of_a_step():
    untrained_run("dqn", {"env.id": LEGAL, "env.kwargs": {"length": 3, "free_steps": 1}})
    data = recorded(2)
    assert data["action_masks"].sum(1).tolist() == [5, 2, 2] * 2
    assert data["next_action_masks"].sum(1).tolist() == [2, 2, 0] * 2
    assert data["action_masks"][range(6), data["actions"]].all()


def test_an_episode_that_a_fault_cuts_is_left_out():
    faulty = {"env.id": "tests.support.toy_envs:Faulty-v0", "env.kwargs": {"how": "raise", "at": 2, "once": "failed"}}
    untrained_run("ppo", faulty | {"env.max_restarts": 1})
    assert recorded(1)["observations"][:, 2].tolist() == [0, 1, 2]
    assert Path("failed").exists()


def test_a_failure_leaves_no_file():
    untrained_run("ppo", {"env.id": "tests.support.toy_envs:Faulty-v0", "env.kwargs": {"how": "raise", "at": 2}})
    with pytest.raises(EnvError):
        recorded(1)
    assert [each.name for each in Path().iterdir()] == ["RUN"]


def test_the_command_replaces_no_file():
    untrained_run("ppo", COUNTER)
    command = ["record", "RUN", "env.kwargs.length=4", "--episodes", "2", "-o", "new/demos.npz"]
    assert CliRunner().invoke(main, command).stdout == "Wrote new/demos.npz: 2 episodes, 8 steps, mean return 4.0\n"
    result = CliRunner().invoke(main, [*command, "--episodes", "1"])
    assert (result.exit_code, len(load_dataset("new/demos.npz"))) == (2, 8)
    assert "exists already" in result.stderr


def test_a_team_or_another_format_is_refused():
    untrained_run("ippo")
    with pytest.raises(UsageError, match="holds a team"):
        recorded(1)
    with pytest.raises(UsageError, match=r"saved as a \.npz file"):
        recorded(1, file="demos.h5")


@pytest.mark.parametrize(
    ("algorithm", "env_id", "kwargs"),
    [
        ("bc", ECHO, {"obs": "nested", "action": "Tuple"}),
        long_case("bc", LEGAL, {"where": "obs", "choices": 2}),
        long_case("bc", LEGAL, {}),
        long_case("iql", ECHO, {"obs": "Discrete", "action": "Box"}),
        long_case("cql", "Pendulum-v1", {}),
        long_case("dqn", LEGAL, {}),
    ],
)
def test_offline_algorithms_and_replay_read_the_file(algorithm, env_id, kwargs):
    env = {"env.id": env_id, "env.kwargs": kwargs}
    untrained_run("ppo", env)
    recorded(3)
    key, steps = ("replay.load", 200) if algorithm == "dqn" else ("dataset", 3)
    assert metrics(trained(algorithm, env | {key: "demos.npz", "max_env_step": steps}))[-1]["train_iter"] > 0
