import os
import re
import subprocess
import sys
from ctypes.util import find_library
from functools import partial
from pathlib import Path

import imageio_ffmpeg
import numpy as np
import pytest
from PIL import Image, ImageSequence

from middleware import CkptSaver
from pipeline import UsageError
from pipeline.plots.play import record_video
from pipeline.trained.run_evaluation import score_run
from tests.support.helpers import config, policy_for, run
from tests.support.outputs import refusal, rlpipe
from tests.support.suite_envs import Painter

LAMP = {"env.id": "tests.support.outputs:Lamp-v0"}


def saved(algorithm, overrides):
    cfg = config(algorithm, overrides)
    run(CkptSaver(policy_for(cfg), cfg.run_dir))
    return cfg.run_dir


def gif(file):
    """Each frame's brightness and milliseconds."""
    with Image.open(file) as image:
        return [(each.convert("L").getpixel((0, 0)), each.info["duration"]) for each in ImageSequence.Iterator(image)]


@pytest.mark.parametrize("manager", ["serial", "vector"])
def test_the_video_shows_the_episodes_that_evaluation_scores(manager):
    stateful = {"policy.model.recurrent": "gru", "policy.connectors.env_to_model": ["frame_stack"]}
    run_dir = saved("ppo", LAMP | stateful | {"env.type": manager})
    returns, seconds = record_video(run_dir, "lamp.gif", 3, 5)
    assert returns == score_run(run_dir, 3, 5)
    assert (gif("lamp.gif"), seconds) == ([(0, 100), (60, 100), (120, 100), (180, 100)] * 3, pytest.approx(1.2))


def test_an_mp4_has_the_envs_rate_and_even_sides():
    run_dir = saved("dqn", LAMP | {"env.kwargs.fps": 125})
    assert rlpipe("play", run_dir, "--video", "lamp.mp4", "--episodes", 2).exit_code == 0
    # imageio_ffmpeg.read_frames leaves its pipes open if ffmpeg has ended first.
    command = [imageio_ffmpeg.get_ffmpeg_exe(), "-i", "lamp.mp4", "-f", "rawvideo", "-pix_fmt", "gray", "-"]
    decoded = subprocess.run(command, capture_output=True, check=True, stdin=subprocess.DEVNULL)
    assert all(each in decoded.stderr for each in (b" 125 fps", b" 22x16", b" yuv420p"))
    assert list(decoded.stdout[:: 22 * 16]) == pytest.approx([0, 60, 120, 180] * 2, abs=15)


def test_a_gif_keeps_the_speed_of_an_env_that_is_too_fast_for_it():
    record_video(saved("dqn", LAMP | {"env.kwargs.fps": 100}), "lamp.gif", 2, 0)
    assert [duration for _, duration in gif("lamp.gif")] == [20] * 4


def test_a_teams_video_has_a_frame_for_each_joint_step():
    record_video(saved("mappo", {"env.id": "tests.support.outputs:LitRelay"}), "team.gif", 1, 0)
    assert gif("team.gif") == [(50 * step, 200) for step in range(5)]


def test_cartpole_is_rendered_without_a_display():
    record_video(saved("ppo", {"env.max_episode_steps": 3}), "pole.gif", 1, 0)
    with Image.open("pole.gif") as image:
        assert (image.size, image.n_frames, np.asarray(image.convert("L")).min()) == ((600, 400), 4, 0)


@pytest.mark.parametrize(
    ("overrides", "file", "said"),
    [
        (
            {"env.id": "tests.support.toy_envs:Counter-v0"},
            "older.gif",
            "can't be filmed: its render() raised NotImplementedError",
        ),
        (LAMP | {"env.kwargs.fails_at": 2}, "older.gif", "its render() returned None"),
        (LAMP, "older.avi", "Use .gif or .mp4"),
    ],
)
def test_a_refusal_keeps_the_older_file(overrides, file, said):
    run_dir = saved("dqn", overrides)
    Path(file).write_text("older")
    assert said in refusal("play", run_dir, "--video", file)


def painted(frame, modes=None):
    return saved("dqn", {"env.id": partial(Painter, frame, modes), "fused": False})


@pytest.mark.parametrize(
    ("frame", "brightness"),
    [
        (np.full((10, 10, 3), 0.4), 102),
        (np.full((4, 4), 102.0), 102),
        ([[[102] * 4]], 102),
        (np.ones((4, 4), bool), 255),
    ],
)
def test_frames_of_other_types_than_uint8_are_converted(frame, brightness):
    record_video(painted(frame), "frames.gif", 1, 0)
    assert {each for each, _ in gif("frames.gif")} == {brightness}


@pytest.mark.parametrize(
    ("frame", "modes", "said"),
    [
        (None, ["ansi"], "returned None. Its metadata lists only the render modes ['ansi']"),
        (np.full((4, 4, 3), -2.0), None, "returned float64[4, 4, 3] from -2 to -2"),
        (RuntimeError("gladLoadGL error"), None, "Without a display, MuJoCo needs EGL or OSMesa"),
        (ModuleNotFoundError("No module named 'seaborn'"), None, "Install what it names."),
    ],
)
def test_an_env_that_gives_no_image_is_refused_with_the_cause(frame, modes, said, monkeypatch):
    monkeypatch.setattr(os, "environ", {name: each for name, each in os.environ.items() if "DISPLAY" not in name})
    with pytest.raises(UsageError, match=re.escape(said)):
        record_video(painted(frame, modes), "none.gif", 1, 0)


@pytest.mark.skipif(not any(map(find_library, ("EGL", "OSMesa"))), reason="needs OpenGL without a display")
def test_opengl_is_chosen_before_the_envs_module_is_imported(monkeypatch):
    Path("physics.py").write_text(
        "import os\nfrom tests.support.outputs import Lamp\nCHOSEN = os.environ.get('MUJOCO_GL')\nclass Arm(Lamp): pass"
    )
    run_dir = saved("dqn", {"env.id": "physics:Arm", "fused": False})
    del sys.modules["physics"]
    unset = ("DISPLAY", "WAYLAND_DISPLAY", "MUJOCO_GL")
    monkeypatch.setattr(os, "environ", {name: each for name, each in os.environ.items() if name not in unset})
    record_video(run_dir, "arm.gif", 1, 0)
    assert sys.modules["physics"].CHOSEN in ("egl", "osmesa")


def test_opengl_that_fails_when_the_envs_module_is_imported_is_explained(monkeypatch):
    Path("physics.py").write_text("from tests.support.outputs import Lamp\nclass Arm(Lamp): pass")
    run_dir = saved("dqn", {"env.id": "physics:Arm", "fused": False})
    del sys.modules["physics"]
    Path("physics.py").write_text("raise ImportError('Cannot initialize a headless EGL display.')")
    monkeypatch.setattr(os, "environ", {name: each for name, each in os.environ.items() if "DISPLAY" not in name})
    with pytest.raises(UsageError, match=r"OpenGL does not start.*headless EGL display\. .*MUJOCO_GL="):
        record_video(run_dir, "arm.gif", 1, 0)
