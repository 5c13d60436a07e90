"""Random access to a source of any size and kind, through a copy on the node's own disk.

The file is: where the summary starts, the records, their offsets, the summary. It has a name only while it is being
written, so that the ranks of a node share the work and a killed job leaves nothing behind.
"""

import fcntl
import json
import os
import shutil
import struct
import tempfile
import weakref
from hashlib import sha256
from pathlib import Path
from typing import BinaryIO

from tp.data.example import Example
from tp.data.source import Source
from tp.errors import JobError

_OFFSET = struct.Struct("<Q")
_ENCODE = json.JSONEncoder(separators=(",", ":"), default=str).encode


class RowCache:
    def __init__(self, source: Source) -> None:
        path = Path(tempfile.gettempdir(), f"tp-rows-{os.getuid()}-{sha256(source.identity().encode()).hexdigest()}")
        self._file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        weakref.finalize(self, os.close, self._file)
        if os.fstat(self._file).st_uid != os.getuid():
            raise JobError(f"{path} belongs to another user; set TMPDIR to a folder of your own")
        fcntl.flock(self._file, fcntl.LOCK_EX)
        try:
            if not any(os.pread(self._file, _OFFSET.size, 0)):
                with open(self._file, "wb", closefd=False) as file:
                    _write(source, file)
        except OSError as error:
            raise JobError(f"cannot index {source.name} in {path.parent}: {error.strerror}; set TMPDIR") from None
        finally:
            path.unlink(missing_ok=True)
            fcntl.flock(self._file, fcntl.LOCK_UN)
        (start,) = _OFFSET.unpack(os.pread(self._file, _OFFSET.size, 0))
        summary = json.loads(os.pread(self._file, os.fstat(self._file).st_size - start, start))
        self.rows: int = summary["rows"]
        self.fingerprint: str = summary["fingerprint"]
        self.notes: list[str] = summary["notes"]
        self._offsets = start - (self.rows + 1) * _OFFSET.size

    def read(self, row: int) -> Example:
        start, end = struct.unpack("<2Q", os.pread(self._file, 2 * _OFFSET.size, self._offsets + row * _OFFSET.size))
        fields, origin = json.loads(os.pread(self._file, end - start, start))
        return Example(*[*fields, origin])


def _write(source: Source, file: BinaryIO) -> None:
    file.truncate(0)
    digest = sha256()
    rows = 0
    end = file.write(bytes(_OFFSET.size))
    with tempfile.TemporaryFile() as offsets:
        offsets.write(_OFFSET.pack(end))
        for row in source:
            # The origin stays out of the digest: the same rows in another place are the same data.
            fields = _ENCODE([row.messages, row.answer, row.chosen, row.rejected, row.tools, row.extra]).encode()
            digest.update(fields)
            end += file.write(b"[%b,%b]" % (fields, _ENCODE(row.origin).encode()))
            offsets.write(_OFFSET.pack(end))
            rows += 1
        offsets.seek(0)
        shutil.copyfileobj(offsets, file)
    start = file.tell()
    file.write(_ENCODE({"rows": rows, "fingerprint": digest.hexdigest(), "notes": source.notes}).encode())
    file.seek(0)
    file.write(_OFFSET.pack(start))
