"""Our previous release as a peer, which is taken from git and runs its own benchmark code."""

import io
import subprocess
import tempfile
import zipfile
from pathlib import Path

from benchmarks.workloads import RELEASE, CannotRun

ROOT = Path(__file__).resolve().parents[1]
CACHE = ROOT / ".cache" / "benchmarks"


def checkout() -> Path:
    """Return the folder that holds the release, and unpack it there if this is the first call."""
    if (folder := CACHE / RELEASE).is_dir():
        return folder
    command = ["git", "archive", "--format=zip", RELEASE, "benchmarks", "configs", "middleware", "pipeline"]
    try:
        result = subprocess.run(command, cwd=ROOT, capture_output=True, check=False)
    except FileNotFoundError:
        raise CannotRun("it is taken from git, which is not installed.") from None
    if result.returncode:
        raise CannotRun(
            f"it is taken from the repository's history, so it needs a full clone ({result.stderr.decode().strip()})."
        )
    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as temporary:  # So that a stop leaves no half checkout.
        zipfile.ZipFile(io.BytesIO(result.stdout)).extractall(unpacked := Path(temporary, RELEASE))
        unpacked.rename(folder)
    return folder
