"""Writes commands that the user can paste into their shell."""

import re
import shlex
import sys


def quote_for_shell(text: str) -> str:
    """Quote one argument if it needs that: for a POSIX shell, or on Windows for both cmd and PowerShell."""
    if sys.platform != "win32":
        return shlex.quote(text)
    return text if re.fullmatch(r"[\w.:\\/+-]+", text) else f'"{text}"'
