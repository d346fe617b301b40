"""Streams frames to ffmpeg, so that a long episode takes no more memory than a short one."""

import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.kernel.errors import UsageError
from pipeline.system.imports import import_extra

FORMATS = (".gif", ".mp4")
_FASTEST_GIF = 50  # Viewers slow down a GIF whose frames last under 0.02 s.
# What all players take: 4:2:0 colour, which needs even sides.
_MP4 = ("-vf", "pad=ceil(iw/2)*2:ceil(ih/2)*2", "-c:v", "libx264", "-pix_fmt", "yuv420p", "-movflags", "+faststart")
_LOSSLESS = ("-c:v", "libx264rgb", "-qp", "0", "-preset", "ultrafast")


class Video:
    """A video being written to `path`, in a scratch folder. Call `finish` to complete it, and `close` in any case."""

    def __init__(self, path: Path) -> None:
        try:
            ffmpeg = import_extra("imageio_ffmpeg", "viz", "Writing a video").get_ffmpeg_exe()
        except RuntimeError as error:
            raise UsageError(f"Writing a video needs ffmpeg. {error}") from error
        self._command, self._path, self._log = [ffmpeg, "-v", "error"], path, path.with_name("log")
        # A GIF's palette depends on all frames, so they wait on disk.
        self._stream = path.with_name("frames.nut") if path.suffix == ".gif" else path
        self._process: Any = None
        self.seconds = 0.0

    def add(self, frame: np.ndarray, fps: float) -> None:
        """Append a frame, which is uint8 [height, width, 3]."""
        if self._process is None:
            self._shape, self._fps, size = frame.shape, fps, f"{frame.shape[1]}x{frame.shape[0]}"
            source = ("-f", "rawvideo", "-pix_fmt", "rgb24", "-s", size, "-r", str(fps), "-i", "-")
            self._start(*source, *(_MP4 if self._stream == self._path else _LOSSLESS), self._stream)
        if frame.shape != self._shape:
            raise UsageError(f"The env's frames changed from {self._shape} to {frame.shape}. Render at one size.")
        try:
            self._process.stdin.write(frame.tobytes())
        except BrokenPipeError:
            self._wait()
            raise
        self.seconds += 1 / fps

    def finish(self) -> None:
        self._wait()
        if self._stream != self._path:
            palette, rate = self._path.with_name("palette.png"), min(self._fps, _FASTEST_GIF)
            self._start("-i", self._stream, "-vf", "palettegen", palette)
            self._wait()
            paint = f"[0]fps={rate}:eof_action=pass[frames];[frames][1]paletteuse=dither=none:diff_mode=rectangle"
            self._start("-i", self._stream, "-i", palette, "-lavfi", paint, self._path)
            self._wait()

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._end()

    def _start(self, *arguments: str | Path) -> None:
        with self._log.open("wb") as log:
            self._process = subprocess.Popen([*self._command, *arguments], stdin=subprocess.PIPE, stderr=log)

    def _end(self) -> int:
        with suppress(BrokenPipeError):
            self._process.stdin.close()
        return int(self._process.wait())

    def _wait(self) -> None:
        if code := self._end():
            said = self._log.read_text(errors="replace").strip().partition("\n")[0]
            raise UsageError(f"ffmpeg could not write the video: {said or f'it ended with {code}'}. Is the disk full?")
