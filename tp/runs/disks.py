"""Says which disk is full. Most libraries say only that one is."""

import errno
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

_SIGNS = (os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT))
_FULL_BYTES = 1 << 20


def is_full_disk(error: BaseException) -> bool:
    return any(sign in str(error) for sign in _SIGNS)


def full_disk(error: BaseException, likely: Path | None = None) -> str | None:
    """None for any other error. ``likely`` is where the caller writes."""
    cause: BaseException | None = error
    while cause and not is_full_disk(cause):
        cause = cause.__cause__ or cause.__context__
    if cause is None:
        return None
    sign = next(sign for sign in _SIGNS if sign in str(cause))
    if isinstance(cause, OSError) and isinstance(cause.filename, str | bytes | Path):
        return f"cannot write {os.fsdecode(cause.filename)}: {sign}; free some space or quota there"
    caches = os.environ.get("HF_HOME") or os.path.expanduser("~/.cache")
    folders = [str(folder) for folder in (likely, tempfile.gettempdir(), caches, "/dev/shm") if folder]
    # A quota does not show as a lack of free space.
    suspects = list(filter(_is_full, folders)) or folders
    return f"cannot write to {' or '.join(suspects)}: {sign}; free some space or quota there"


def _is_full(folder: str) -> bool:
    with suppress(OSError):
        return shutil.disk_usage(folder).free < _FULL_BYTES
    return False
