"""Installs the lowest or the newest versions that setup.py allows into a new venv, and runs tests/essentials.py there.

It needs only the standard library. pip's own settings hold, such as PIP_EXTRA_INDEX_URL for torch's CPU builds.
"""

import argparse
import ast
import re
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).parents[1]
EXTRAS = ["onnx"]
_REQUIREMENT = re.compile(r"(?P<name>[\w.-]+)(\[.+\])?>=(?P<bound>[\d.]+)(?P<marker>;.+)?")


def declared_requirements() -> list[str]:
    """Read from setup.py what rlpipe and the tested extras require."""
    nodes = ast.walk(ast.parse((ROOT / "setup.py").read_bytes()))
    arguments = {node.arg: node.value for node in nodes if isinstance(node, ast.keyword)}
    extras = arguments["extras_require"]
    assert isinstance(extras, ast.Dict)
    lists = [
        each for name, each in zip(extras.keys, extras.values, strict=True) if name and ast.literal_eval(name) in EXTRAS
    ]
    return [each for listed in (arguments["install_requires"], *lists) for each in ast.literal_eval(listed)]


def lowest_pin(requirement: str) -> str:
    """Turn "name>=1.2" into "name==1.2", which pip reads as exactly 1.2.0."""
    if (match := _REQUIREMENT.fullmatch(requirement)) is None:
        raise SystemExit(f"setup.py: {requirement} needs a lower bound, as in name>=1.2.")
    return f"{match['name']}=={match['bound']}{match['marker'] or ''}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("versions", choices=["lowest", "newest"])
    is_lowest, pins = parser.parse_args().versions == "lowest", list(map(lowest_pin, declared_requirements()))
    with tempfile.TemporaryDirectory(prefix="rlpipe-versions-") as folder:
        venv.create(folder, with_pip=True)
        python = str(Path(folder, "Scripts" if sys.platform == "win32" else "bin", "python"))
        pip = [python, "-m", "pip", "--disable-pip-version-check"]
        packages = [f".[{','.join(EXTRAS)}]", "hypothesis", "pytest", *(pins if is_lowest else [])]
        if code := subprocess.call([*pip, "install", "--quiet", "--no-compile", "--editable", *packages], cwd=ROOT):
            return code
        names = {pin.partition("==")[0] for pin in pins}
        installed = subprocess.check_output([*pip, "freeze"], encoding="utf-8").splitlines()
        print(*(each for each in installed if each.partition("==")[0].lower() in names), flush=True)
        # Old libraries warn of each other, which the other tests take for errors.
        return subprocess.call([python, "-m", "pytest", "-q", "-o", "filterwarnings=", "tests/essentials.py"], cwd=ROOT)


if __name__ == "__main__":
    sys.exit(main())
