"""What a process runs to train: a config's recipe, or a user's script."""

from collections.abc import Sequence
from typing import NamedTuple

from pipeline.config.validated import Config
from pipeline.runs.env_registration import Registration


class RecipeEntry(NamedTuple):
    """The recipe of a config. The file that defined the config is run first, since it may register envs."""

    config: Config
    config_file: str | None = None
    env_registration: Registration | None = None  # What `env.id` must stand for after that.


class ScriptEntry(NamedTuple):
    """A script with its own arguments. It has a `module` if it was started with `python -m`."""

    script: str
    module: str | None = None
    arguments: Sequence[str] = ()


EntryPoint = RecipeEntry | ScriptEntry
