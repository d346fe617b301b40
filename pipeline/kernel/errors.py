"""The errors that rlpipe raises on purpose. Each message names the cause and the fix."""

import logging

log = logging.getLogger("rlpipe")  # For what is probably a mistake, but may be meant.


def error_text(error: BaseException) -> str:
    """Return what a command prints for this error, in place of a traceback."""
    return "\n".join([f"Error: {error}", *getattr(error, "__notes__", [])])


class UsageError(ValueError):
    """Bad input. The command line prints it without a traceback and exits with 2."""


class ConfigError(UsageError):
    """A config key, value or file that can't be used."""


class WiringError(UsageError):
    """A list of middleware in which a step would not get its input."""


class TrainingError(RuntimeError):
    """A run that started and can't give a trustworthy result. The command line exits with 1."""
