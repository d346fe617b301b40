"""Keeps compiled kernels on disk. A file that is missing, damaged or can't be written only costs a compilation."""

import hashlib
import os
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import platformdirs

_CHECKSUM_BYTES = 32


def cached(name: str, build: Callable[[], bytes]) -> bytes:
    """Return the machine code of this name, which must tell apart all that the code depends on."""
    path = Path(os.environ.get("RLPIPE_CACHE_DIR") or platformdirs.user_cache_dir("rlpipe"), "kernels", name)
    with suppress(OSError):
        stored = path.read_bytes()
        if stored[:_CHECKSUM_BYTES] == _checksum(name, code := stored[_CHECKSUM_BYTES:]):
            return code
    code, draft = build(), path.with_suffix(f".{uuid.uuid4().hex}")
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(_checksum(name, code) + code)
            draft.replace(path)  # Other processes see the whole file or none.
        finally:
            draft.unlink(missing_ok=True)
    return code


def _checksum(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()
