"""Every name, config key, command and flag of a release still works. Adding to them is free."""

import dataclasses
import re
import subprocess
import sys

import gymnasium as gym
import pytest
from easydict import EasyDict

import pipeline
from pipeline import connectors, load_config
from pipeline.envs import AsyncEnvManager, ParallelEnvManager, SerialEnvManager, VectorEnvManager, make_env_manager
from pipeline.policies import make_policy
from tests.release import commands, keys, names
from tests.release.record import RELEASES, describe_names, extras, read

each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)


def each_entry(file):
    entries = [(release, key) for release in RELEASES for key in read(release, file) if key != keys.EVERY]
    return [pytest.param(read(release, file), key, id=f"{release.name}-{key}") for release, key in entries]


def nothing_in(problems):
    if problems:
        pytest.fail("\n".join(["This breaks what was released:", *problems]), pytrace=False)


def test_the_first_release_is_among_those_that_are_checked():
    assert "b08490f" in [each.name for each in RELEASES]


@pytest.mark.parametrize(("record", "group"), each_entry("names"))
def test_released_names_keep_their_arguments_and_members(record, group):
    nothing_in(names.breaks(record[group], describe_names(group)))


@pytest.mark.parametrize(("record", "case"), each_entry("defaults"))
def test_released_keys_keep_their_defaults(record, case):
    nothing_in(keys.breaks(keys.of_case(record, case), keys.defaults_of(case)))


@pytest.mark.parametrize(("record", "case"), each_entry("defaults"))
def test_released_keys_can_be_set(record, case):
    values = {key: each for key, each in keys.of_case(record, case).items() if ".0." not in key}
    assert keys.breaks(values, keys.flattened(load_config(keys.loaded(case), values))) == []


# What a choice can't do without.
NEEDS = {
    "tensors": "{section}={{type: tensors, source: demos}}",
    "sequence": "{section}={{type: sequence, length: 2}}",
    "exp": "{section}={{type: exp, start: 0.5, end: 0.1}}",
}


@pytest.mark.parametrize(("record", "case"), each_entry("choices"))
def test_released_choices_are_accepted(record, case):
    overrides = [
        NEEDS.get(choice, "{key}={choice}").format(key=key, choice=choice, section=key.removesuffix(".type"))
        for key, choices in keys.of_case(record, case).items()
        for choice in choices
    ]
    nothing_in(keys.refusals(case, overrides))


@pytest.mark.parametrize(
    ("route", "stage", "name"),
    [
        ("env_to_model", dict(type="normalize_observations", parts=None, clip=5), "NormalizeObservations"),
        ("env_to_model", dict(type="frame_stack", frames=2), "FrameStack"),
        ("env_to_model", dict(type="previous_action_reward", actions=2, rewards=0), "PreviousActionReward"),
        ("env_to_model", dict(type="flatten", keep_images=True), "Flatten"),
        ("env_to_model", dict(type="float32"), "Float32"),
        ("env_to_model", dict(type="observations_from_episodes", newest=True), "ObservationsFromEpisodes"),
        ("env_to_model", dict(type="batch_items"), "BatchItems"),
        ("model_to_env", dict(type="unpack_actions"), "UnpackActions"),
        ("model_to_env", dict(type="rescale_actions"), "RescaleActions"),
        ("model_to_env", dict(type="clip_actions"), "ClipActions"),
        ("model_to_env", dict(type="shift_actions"), "ShiftActions"),
        ("learner", dict(type="normalize_rewards", gamma=0.5), "NormalizeRewards"),
        ("learner", dict(type="as_when_acting"), "AsWhenActing"),
        ("learner", dict(type="columns_from_episodes", names=["reward"]), "ColumnsFromEpisodes"),
        ("learner", dict(type="start_states"), "StartStates"),
        ("learner", dict(type="numpy_to_tensor", device="cpu", pin_memory=False, modules=["a"]), "NumpyToTensor"),
    ],
)
def test_released_stage_types_build_their_classes(route, stage, name):
    settings = {"type": "ppo", "connectors": {route: [stage], "defaults": False}}
    cfg = load_config({"env": {"id": "any"}, "policy": settings, "fused": False})
    space = gym.spaces.Box(-1, 1, (2,))
    if name in ("FrameStack", "PreviousActionReward"):  # The network needs one vector.
        cfg.policy.connectors.env_to_model.append({"type": "flatten"})
    stages = getattr(make_policy(cfg, space, space).connectors, route).stages
    assert getattr(connectors, name) in map(type, stages)


def test_the_time_axis_stage_is_known_though_stock_policies_refuse_it():
    cfg = load_config("cartpole_ppo", {"policy.connectors.learner": [dict(type="time_axis", max_seq_len=3)]})
    with pytest.raises(pipeline.ConfigError, match="use TimeAxis"):
        make_policy(cfg, gym.spaces.Box(-1, 1, (2,)), gym.spaces.Discrete(2))


@pytest.mark.parametrize(("record", "name"), each_entry("configs"))
def test_shipped_configs_keep_their_names_algorithms_and_envs(record, name):
    nothing_in(keys.breaks(record[name], keys.flattened(load_config(name))))


@each_release
def test_released_commands_keep_their_arguments_and_flags(release):
    nothing_in(commands.breaks(read(release, "commands"), commands.describe(commands.installed())))


@each_release
def test_released_extras_can_still_be_asked_for(release):
    assert set(read(release, "extras")) <= set(extras())


def printed_by(*arguments):
    return subprocess.run([sys.executable, "-m", *arguments], capture_output=True, text=True, check=True).stdout


def test_the_package_runs_as_the_command():
    assert "cartpole_ppo" in printed_by("pipeline", "list")


def test_the_key_reference_is_printed_by_its_module():
    listed = set(re.findall(r"`([\w.]+)`", printed_by("pipeline.config.reference")))
    assert set(read(RELEASES[0], "defaults")[keys.EVERY]) <= listed


def test_a_loaded_config_is_an_easydict_at_every_depth():
    cfg = load_config("cartpole_ppo")
    assert isinstance(cfg, EasyDict)
    assert isinstance(cfg.policy.learn, EasyDict)


def test_only_an_offline_config_has_a_dataset():
    """examples/tune.py picks the context by this."""
    assert ("dataset" in load_config("pendulum_iql"), "dataset" in load_config("pendulum_sac")) == (True, False)


def test_the_default_task_is_a_task():
    assert isinstance(pipeline.task, pipeline.Task)


@pytest.mark.parametrize(
    ("context", "own"),
    [(pipeline.OnlineRLContext, []), (pipeline.OfflineRLContext, ["train_epoch", "trained_env_step"])],
)
def test_a_context_is_a_dataclass_that_keeps_its_counters(context, own):
    assert dataclasses.is_dataclass(context)
    assert {"total_step", "env_step", "env_episode", "train_iter", "last_eval_value", *own} <= context().kept


def test_the_bit_flipping_env_is_registered_by_its_module():
    env = dict(id="pipeline.envs.bitflip:BitFlip-v0", kwargs=dict(bits=3))
    assert make_env_manager(load_config({"env": env, "policy": {"type": "dqn"}})).action_space.n == 3


@pytest.mark.parametrize("manager", [SerialEnvManager, ParallelEnvManager, AsyncEnvManager, VectorEnvManager])
def test_env_managers_take_the_options_that_their_signatures_leave_unnamed(manager):
    options = dict(step_timeout=9, start_timeout=9, max_restarts=1, info_keys=["lives"])
    if manager is VectorEnvManager:
        env = manager(lambda: gym.make_vec("CartPole-v1", 2), 2, **options)
    else:
        env = manager([lambda: gym.make("CartPole-v1")] * 2, **options)
    assert env.env_num == 2
