"""Notices that a resumed run's env or code is no longer what it was, which its config can't show."""

import shutil
from collections.abc import Sequence

from pipeline.kernel.errors import ConfigError, log
from pipeline.runs.code_digests import changed_code, describe_changes
from pipeline.runs.directory import RunDirectory
from pipeline.runs.env_registration import require_same_env
from pipeline.runs.origin import Origin
from pipeline.system.portability import replace_path

# With another value of one of these, an evaluation's score means something else.
_SCORING_KEYS = (
    *("env.id", "env.kwargs", "env.per_env_kwargs", "env.wrappers"),
    *("env.max_episode_steps", "eval.max_episode_steps"),
)


class CodeChanges:
    """What has changed since a run was last trained. Making it refuses an id that now stands for another env."""

    def __init__(self, run: RunDirectory) -> None:
        self._run, then = run, Origin.read(run.path)
        now = then.with_present_code(run.path, run.cfg)
        self._code, self._registration = changed_code(then.code, now.code), None
        if (trained_on := then.registration_for(run.cfg)) is not None:
            assert run.cfg is not None
            self._registration = require_same_env(trained_on, run.cfg)

    def misfit(self, error: Exception) -> ConfigError:
        """Explain an error that a policy or a middleware has raised on being given its saved state."""
        changed = f" This code has changed: {describe_changes(self._code)}." if self._code else ""
        return ConfigError(
            f"The state in {self._run.path} does not fit what is built now.{changed} "
            f"Change that back, or start a new run.\n{type(error).__name__}: {error}"
        )

    def report(self, changed_keys: Sequence[str], env_step: int) -> None:
        """Warn of the changes, and set `best/` aside if its score can't be compared with the coming ones."""
        if self._registration:
            log.warning("%s.", self._registration)
        if self._code:
            log.warning("This code has changed since the run was saved: %s.", describe_changes(self._code))
        changed = [*changed_keys, *self._code, *["env.id"] * bool(self._registration)]
        scoring = [key for key in dict.fromkeys(changed) if f"{key}.".startswith(tuple(f"{k}." for k in _SCORING_KEYS))]
        if scoring and self._run.best.is_dir():
            aside = self._run.path / f"best_until_step_{env_step}"
            with self._run.writing():
                shutil.rmtree(aside, ignore_errors=True)
                replace_path(self._run.best, aside)
            log.warning(
                "Scores from before the change of %s can't be compared with new ones, so best/ starts anew. "
                "The old one is in %s.",
                *(", ".join(scoring), aside),
            )
