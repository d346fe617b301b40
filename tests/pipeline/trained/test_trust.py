"""Loading a run that someone else made runs nothing that it holds, and calls only what the rule allows."""

import json
import os
import re
import shutil
import sys
from functools import partial
from pathlib import Path

import gymnasium as gym
import pytest

from middleware import CkptSaver
from pipeline import ConfigError, UsageError, load_config, load_policy
from pipeline.export import export_onnx
from pipeline.plots.logged_runs import read_runs
from pipeline.plots.play import record_video
from pipeline.system.imports import import_object
from pipeline.system.trust import stored_names
from pipeline.trained.demonstrations import record_demonstrations
from pipeline.trained.run_evaluation import score_run
from tests.support.helpers import long_case, policy_for, python, rlpipe_process, run, untrained_run
from tests.support.imported import forget_modules_in

MARKS = "open('MARK', 'w').close()\n"
TOUCH = "def touch(path='MARK'):\n    open(path, 'w').close()\n    return lambda batch: batch\n"
NETWORK = """
from torch import nn

class Net(nn.Linear):
    def __init__(self, observation_space, action_space):
        super().__init__(4, 2)
"""
REGISTERS = "import gymnasium\ngymnasium.register('Mine-v0', 'gymnasium.envs.classic_control:CartPoleEnv')\n"
CONFIG = "config = dict(env=dict(id='CartPole-v1'), policy=dict(type='dqn', model=dict(network=Net)))\n"
LOADERS = {
    "load_policy": load_policy,
    "eval": lambda run_dir, **options: score_run(run_dir, 1, 0, **options),
    "play": lambda run_dir, **options: record_video(run_dir, "out.gif", 1, 0, **options),
    "record": lambda run_dir, **options: record_demonstrations(run_dir, "out.npz", 1, 0, **options),
    "export": lambda run_dir, **options: export_onnx(run_dir, "out.onnx", **options),
}


@pytest.fixture(autouse=True)
def _forgotten_afterwards(tmp_path):
    yield
    forget(tmp_path)


def forget(folder):
    """Be as a process that has imported nothing from this folder, and has made no mark."""
    forget_modules_in(folder, sys.modules)
    sys.path[:] = [each for each in sys.path if not each.startswith(str(folder))]
    gym.registry.pop("Mine-v0", None)
    Path("MARK").unlink(missing_ok=True)


def write(file, text):
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    Path(file).write_text(text)
    return Path(file).absolute()


def install(module, text):
    sys.path.append(str(write(f"venv/site-packages/{module}.py", text).parents[module.count("/")]))


def saved(overrides=None, run_dir="RUN"):
    return untrained_run("dqn", overrides, run_dir)


def saved_from(file, run_dir="RUN"):
    run(CkptSaver(policy_for(load_config(file, ["fused=false"])), run_dir))


def edit(file, changes):
    content = json.loads(Path(file).read_text())
    for key, value in changes.items():
        *parents, name = key.split(".")
        section = content
        for parent in parents:
            section = section[parent]
        section[name] = value
    Path(file).write_text(json.dumps(content))


def assert_refused(load, named, run_dir="RUN"):
    with pytest.raises(UsageError, match=r"--trust, or trust=True") as refusal:
        load(run_dir)
    assert named in str(refusal.value)
    assert not Path("MARK").exists()


@pytest.mark.parametrize("command", ["load_policy", "eval", *map(long_case, ["play", "record", "export"])])
def test_a_stored_connector_does_not_call_an_installed_function(command, tmp_path):
    install("marker", f"import pipeline\n{TOUCH}")
    saved({"policy.connectors.env_to_model": [{"type": "marker:touch", "path": "MARK"}]})
    Path("MARK").unlink()
    assert_refused(LOADERS[command], "marker:touch")


@pytest.mark.parametrize("command", ["load_policy", "eval", *map(long_case, ["play", "record", "export"])])
def test_a_file_inside_the_run_is_not_executed(command, tmp_path):
    write("RUN/inside.py", MARKS + NETWORK)
    saved({"policy.model.network": "RUN.inside:Net"})
    forget(tmp_path)
    assert_refused(LOADERS[command], "RUN.inside:Net")


@pytest.mark.parametrize("command", ["load_policy", *map(long_case, ["eval", "play", "record", "export"])])
def test_trust_runs_what_a_moved_run_holds(command, tmp_path):
    write("RUN/inside.py", MARKS + NETWORK)
    sys.path.append(str(tmp_path / "RUN"))
    saved({"policy.model.network": "inside:Net"})
    forget(tmp_path)
    shutil.move("RUN", "moved")
    assert_refused(LOADERS[command], "inside:Net", "moved")
    LOADERS[command]("moved", trust=True)
    Path("MARK").unlink()
    Path("out.npz").unlink(missing_ok=True)
    assert_refused(LOADERS[command], "inside:Net", "moved")  # Also now that it has been imported.


@pytest.mark.parametrize(
    "route", ["link", "current directory", "own module", *map(long_case, ["working_dir", "script", "search path"])]
)
def test_no_route_leads_into_the_run(route, tmp_path, monkeypatch):
    run_dir = saved()
    write("RUN/inside.py", MARKS + NETWORK)
    write("own.py", "from RUN.inside import Net")
    edit("RUN/config.json", {"policy.model.network": "own:Net" if route == "own module" else "inside:Net"})
    Path("link").symlink_to(run_dir)
    origin = {"working_dir": str(run_dir), "script": str(run_dir / "train.py"), "link": str(tmp_path / "link")}
    edit("RUN/origin.json", {"script" if route == "script" else "working_dir": origin.get(route)})
    if route == "search path":
        sys.path.insert(0, "link")
    if route == "current directory":
        monkeypatch.chdir(run_dir)
        sys.path.insert(0, "")
    before = list(sys.path)
    assert_refused(load_policy, "inside", run_dir)
    assert [each for each in sys.path if each != str(tmp_path)] == [each for each in before if each != str(tmp_path)]


def test_a_librarys_optional_import_does_not_find_a_file_of_the_run(monkeypatch):
    run_dir = saved()
    write("RUN/optional.py", MARKS)
    write("own.py", "try:\n    import optional\nexcept ImportError:\n    pass\ndef wrap(env):\n    return env")
    edit("RUN/config.json", {"env.wrappers": ["own:wrap"]})
    monkeypatch.chdir(run_dir)
    score_run(".", 1, 0)
    assert not Path("MARK").exists()
    assert str(run_dir) not in sys.path


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"env.wrappers": [{"name": "marker:wrap", "kwargs": {"path": "MARK"}}]}, "marker:wrap"),
        ({"env.wrappers": [{"name": "own:wrap", "kwargs": {"path": "MARK"}}]}, "own:wrap"),
        long_case({"env.wrappers": ["own:marker.wrap"]}, "own:marker.wrap"),
        long_case({"env.wrappers": ["own:bound"]}, "own:bound"),
        ({"env.wrappers": ["pipeline.system.imports:run_script"]}, "run_script"),
        ({"env.type": "parallel", "env.init_fn": "marker:touch"}, "marker:touch"),
        ({"env.id": "marker:touch", "self_play": {}}, "marker:touch"),
        long_case({"env.id": "own:touch", "self_play": {}}, "own:touch"),
        ({"env.id": "noisy:CartPole-v1"}, "does not use gymnasium"),
        long_case({"policy.model.network": "noisy:Net"}, "does not use torch"),
        long_case({"env.id": "tool.__main__:CartPole-v1"}, "is a program"),
        ({"env.id": "this:CartPole-v1"}, "standard library"),
        long_case({"env.id": "RUN.inside:CartPole-v1"}, "RUN.inside:CartPole-v1"),
    ],
)
def test_other_stored_names_need_trust(changes, named, capsys):
    install("marker", f"import gymnasium\n{TOUCH}def wrap(env, path='MARK'):\n    touch(path)\n    return env")
    install("noisy", MARKS)
    install("tool/__main__", f"import gymnasium\n{MARKS}")
    write("own.py", "import functools, marker\nfrom marker import *\nbound = functools.partial(wrap)")
    saved()
    write("RUN/inside.py", MARKS)
    edit("RUN/config.json", changes)
    assert_refused(LOADERS["eval"], named)
    assert not capsys.readouterr().out


def test_a_folder_of_another_python_is_not_the_users(tmp_path):
    saved()
    write("other/lib/python3.9/marker.py", MARKS + TOUCH)
    edit("RUN/origin.json", {"working_dir": str(tmp_path / "other/lib/python3.9")})
    edit("RUN/config.json", {"env.wrappers": ["marker:touch"]})
    assert_refused(LOADERS["eval"], "marker:touch")


@pytest.mark.parametrize(
    "stored", ["beside", *map(long_case, ["/proc/self/cwd/beside", "{}/RUN/../beside", "{}/shared"])]
)
def test_a_stored_folder_must_be_a_fixed_one_of_the_users(stored, tmp_path):
    saved()
    for folder in ("beside", "shared"):
        write(f"{folder}/came_along.py", MARKS + NETWORK)
    os.chmod("shared", 0o1777)
    edit("RUN/origin.json", {"working_dir": stored.format(tmp_path)})
    edit("RUN/config.json", {"policy.model.network": "came_along:Net"})
    with pytest.raises(UsageError, match="came_along"):
        load_policy("RUN")
    assert not Path("MARK").exists()


@pytest.mark.parametrize(
    "file", ["RUN/mine.py", *map(long_case, ["link.py", "venv/site-packages/mine.py", "cleanup.py"])]
)
def test_a_config_file_is_run_only_if_it_is_the_users(file, tmp_path):
    saved()
    for each in ("RUN/mine.py", "venv/site-packages/mine.py"):
        write(each, MARKS + REGISTERS + "config = {}")
    write("cleanup.py", MARKS)
    Path("link.py").symlink_to("RUN/mine.py")
    edit("RUN/origin.json", {"config_file": str(tmp_path / file)})
    edit("RUN/config.json", {"env.id": "Mine-v0", "env.max_episode_steps": 3})
    load_policy("RUN")  # It needs no env.
    assert_refused(LOADERS["eval"], file)
    edit("RUN/config.json", {"env.id": "CartPole"})  # Gymnasium finds this without the file.
    assert score_run("RUN", 1, 0) == [3]


def test_the_users_config_file_registers_the_env(tmp_path):
    saved()
    edit("RUN/origin.json", {"config_file": str(write("project/mine.py", REGISTERS + "config = {}"))})
    edit("RUN/config.json", {"env.id": "Mine-v0", "env.max_episode_steps": 3})
    assert score_run("RUN", 1, 0) == [3]


def test_what_people_really_name_needs_no_trust(tmp_path, monkeypatch):
    install("their_envs", REGISTERS)
    install("their_networks", NETWORK)
    write("project/own.py", f"{TOUCH}def wrap(env):\n    return env")
    monkeypatch.chdir("project")
    wrappers = [{"name": "gymnasium.wrappers:TimeLimit", "kwargs": {"max_episode_steps": 3}}, "own:wrap"]
    stages = [{"type": "own:touch", "path": "mine"}, "pipeline.connectors:NormalizeObservations"]
    names = {"env.id": "their_envs:Mine-v0", "env.wrappers": wrappers, "policy.model.network": "their_networks:Net"}
    run_dir = saved(names | {"policy.connectors.env_to_model": stages})
    monkeypatch.chdir(tmp_path)
    forget(tmp_path)
    sys.path.append(str(tmp_path / "venv/site-packages"))
    load_policy(run_dir)
    assert Path("mine").exists()
    assert score_run(run_dir, 1, 0) == [3]


def test_a_project_folder_can_be_the_run_directory():
    saved({"env.wrappers": ["pipeline.envs.blind:positions_only"], "env.max_episode_steps": 3}, ".")
    assert score_run(".", 1, 0) == [3]


def test_a_name_that_the_user_types_needs_no_trust_and_frees_no_other(monkeypatch):
    install("marker", TOUCH)
    run_dir = saved({"env.max_episode_steps": 3})
    write("RUN/inside.py", "import gymnasium\ndef wrap(env):\n    return gymnasium.wrappers.ClipReward(env, 0, 0.5)")
    monkeypatch.chdir(run_dir)
    assert score_run(".", 1, 0, overrides=["env.wrappers=['inside:wrap']"]) == [1.5]
    edit("config.json", {"env.init_fn": "marker:touch"})
    assert_refused(lambda run_dir: score_run(run_dir, 1, 0, overrides=["env.type=parallel"]), "marker:touch", ".")


def test_editing_one_wrapper_does_not_vouch_for_the_stored_ones():
    install("marker", f"import gymnasium\n{TOUCH}def wrap(env, path='MARK'):\n    touch(path)\n    return env")
    saved({"env.max_episode_steps": 3})
    edit("RUN/config.json", {"env.wrappers": ["gymnasium.wrappers:OrderEnforcing", "marker:wrap"]})
    for override in ("env.wrappers.0=gymnasium:Wrapper", "env.wrappers.1.kwargs.path=MARK"):
        assert_refused(partial(score_run, episodes=1, seed=0, overrides=[override]), "marker:wrap")
    assert score_run("RUN", 1, 0, overrides=["env.wrappers.1.name=marker:wrap"]) == [3]


@pytest.mark.parametrize("name", ["marker:make", long_case("own:make"), long_case("gymnasium:make")])
def test_an_installed_factory_is_not_called_as_the_env(name):
    install("marker", f"import gymnasium\n{TOUCH}make = touch")
    write("own.py", "from marker import make")
    saved()
    edit("RUN/config.json", {"env.id": name})
    assert_refused(LOADERS["eval"], name)


def test_each_run_gets_the_class_of_its_own_config_file(tmp_path):
    for folder in "ab":
        file = write(f"{folder}/twin.py", f"{NETWORK}    home = {folder!r}\n{CONFIG}")
        saved_from(file, f"run_{folder}")
        # As if each had been trained in a process of its own, and then been moved with its file.
        edit(f"run_{folder}/config.json", {"policy.model.network": "__config__.twin:Net"})
        edit(f"run_{folder}/origin.json", {"config_file": str(tmp_path / f"moved_{folder}/twin.py")})
        shutil.move(folder, f"moved_{folder}")
    assert [load_policy(f"run_{folder}").policy.model.home for folder in "ab"] == ["a", "b"]


def test_a_class_in_a_config_file_that_is_gone_or_inside_the_run_is_named(tmp_path):
    saved_from(write("first/one.py", NETWORK + CONFIG))
    edit("RUN/config.json", {"policy.model.network": "__config__.gone:Net"})
    edit("RUN/origin.json", {"config_file": str(tmp_path / "gone.py")})
    with pytest.raises(ConfigError, match=r"Net needs the run's config file .*gone\.py, which is gone"):
        load_policy("RUN")
    write("RUN/gone.py", MARKS + NETWORK + CONFIG)
    assert_refused(load_policy, "RUN/gone.py")
    assert type(load_policy("RUN", trust=True).policy.model).__name__ == "Net"


def test_names_that_acting_does_not_need_are_left_alone():
    saved({"env.max_episode_steps": 3})
    write("RUN/inside.py", MARKS)
    edits = [{"use": "RUN.inside:bonus", "before": "data_pusher"}]
    edit("RUN/config.json", {"recipe": "RUN.inside:recipe", "middleware": edits, "replay.collate": "RUN.inside:join"})
    assert score_run("RUN", 1, 0, overrides=["env.max_episode_steps=2"]) == [2]
    assert not Path("MARK").exists()


def test_reading_curves_imports_nothing_that_a_run_names():
    write("own.py", MARKS + NETWORK)
    saved()
    edit("RUN/config.json", {"policy.type": "own:Net", "policy.model.network": "own:Net"})
    assert read_runs(["RUN"])[0].config["policy"]["type"] == "own:Net"
    assert not Path("MARK").exists()


@pytest.mark.parametrize(
    ("key", "allowed"),
    [
        ("env.type", "pipeline.envs:SerialEnvManager"),
        ("policy.type", "pipeline.policies:DQNPolicy"),
        ("policy.model.activation", "torch.nn:GELU"),
        ("policy.learn.optimizer", "torch.optim:SGD"),
        ("replay.sampler", "pipeline.replay:PrioritizedSampler"),
        ("replay.storage", "pipeline.replay:ListStorage"),
        ("replay.writer", "pipeline.replay:RoundRobinWriter"),
        ("replay.unit", "pipeline.replay:NStep"),
        ("a.key.without.a.base", "tests.support.helpers:Scripted"),
    ],
)
def test_a_key_takes_subclasses_of_its_base_and_not_those_of_another(key, allowed, tmp_path):
    with stored_names(tmp_path):
        assert import_object(allowed, key).__name__ == allowed.partition(":")[2]
        with pytest.raises(UsageError, match=f"{key}: 'pipeline.connectors:Flatten' is"):
            import_object("pipeline.connectors:Flatten", key)


def test_an_installed_class_that_is_no_policy_needs_trust_unless_it_is_registered_as_an_algorithm(tmp_path):
    install("theirs", "class Offered: ...\nclass Other: ...")
    write("venv/site-packages/theirs-1.dist-info/METADATA", "Name: theirs\nVersion: 1")
    write("venv/site-packages/theirs-1.dist-info/entry_points.txt", "[rlpipe.algorithms]\noffered = theirs:Offered")
    with stored_names(tmp_path / "RUN"):
        assert import_object("theirs:Offered", "policy.type").__name__ == "Offered"
        assert_refused(lambda _: import_object("theirs:Other", "policy.type"), "theirs:Other")


@pytest.mark.long
def test_the_command_line_refuses_with_2_and_takes_trust(tmp_path):
    write("RUN/inside.py", MARKS + NETWORK)
    saved({"policy.model.network": "RUN.inside:Net"})
    forget(tmp_path)
    result = rlpipe_process("eval", "RUN")
    assert (result.returncode, Path("MARK").exists()) == (2, False)
    assert re.fullmatch(r"Error: policy.model.network: 'RUN.inside:Net' is inside .*RUN, .*--trust.*\n", result.stderr)
    assert rlpipe_process("eval", "RUN", "--trust").returncode == 0


@pytest.mark.long
def test_workers_do_not_search_a_run_that_is_the_current_directory(monkeypatch):
    monkeypatch.chdir(saved({"env.type": "parallel"}))
    write("cloudpickle.py", MARKS)
    script = (
        "import sys; sys.path.remove(''); from pipeline.trained.run_evaluation import score_run\n"
        "sys.path.insert(0, ''); score_run('.', 1, 0)"
    )
    assert (python("-c", script).returncode, Path("MARK").exists()) == (0, False)
