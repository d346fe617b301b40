"""The versions of what a run's result depends on."""

import platform
import sys
from collections.abc import Mapping
from importlib import metadata
from typing import Any

from pipeline.system.version import __version__

_ALWAYS = ("torch", "numpy", "gymnasium", "numba", "llvmlite", "treevalue", "safetensors")
_IF_LOADED = ("ale_py", "Box2D", "minari", "mpe2", "mujoco", "pettingzoo", "ray")


def package_versions(cfg: Mapping[str, Any] | None) -> dict[str, str]:
    """Look up the versions of the packages that this run uses, without importing any. Unversioned ones are left out."""
    loaded = [name for name in (*_IF_LOADED, *_env_packages(cfg or {})) if name in sys.modules]
    found = {name: _version_of(name) for name in (*_ALWAYS, *loaded) if name != "pipeline"}
    own = {"python": platform.python_version(), "rlpipe": __version__}
    return own | {name: version for name, version in found.items() if version}


def _env_packages(cfg: Mapping[str, Any]) -> list[str]:
    module, _, name = str(cfg.get("env", {}).get("id", "")).rpartition(":")
    spec = getattr(sys.modules.get("gymnasium"), "registry", {}).get(name)
    maker = spec and (spec.entry_point or spec.vector_entry_point)
    made_in = maker if isinstance(maker, str) else getattr(maker, "__module__", None) or ""
    return [each.partition(":")[0].partition(".")[0] for each in (module, made_in) if each]


def _version_of(name: str) -> str | None:
    if isinstance(version := getattr(sys.modules.get(name), "__version__", None), str):
        return str(version)
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None
