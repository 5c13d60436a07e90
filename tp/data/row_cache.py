"""Random access to a source of any size and kind, through a copy on the node's own disk.

The file is: where the summary starts, the records, their offsets, their prompts' keys, the summary. It has a name only
while it is being written, so that the ranks of a node share the work and a killed job leaves nothing behind.
"""

import fcntl
import json
import os
import shutil
import struct
import tempfile
import weakref
from collections.abc import Hashable, Iterator
from hashlib import sha256
from pathlib import Path
from typing import BinaryIO

from tp.data.example import Example
from tp.data.kinds import kind_of, prompt_key
from tp.data.source import Source
from tp.errors import JobError

_OFFSET = struct.Struct("<Q")
_ENCODE = json.JSONEncoder(separators=(",", ":"), default=str, check_circular=False).encode
_KEYS_AT_ONCE = 512
_MOST_KINDS = 64


class RowCache:
    def __init__(self, source: Source) -> None:
        name = sha256(f"{source.identity()}{source.skimmer}".encode()).hexdigest()
        path = Path(tempfile.gettempdir(), f"tp-rows-{os.getuid()}-{name}")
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
        self.total: int | None = summary["total"]
        """With the rows that were skimmed. None where the source was not read to its end."""
        self.kinds: list[int] = summary["kinds"]
        """The first row of each kind."""
        self._keys = start - self.rows * _OFFSET.size
        self._offsets = self._keys - (self.rows + 1) * _OFFSET.size

    def read(self, row: int) -> Example:
        start, end = struct.unpack("<2Q", os.pread(self._file, 2 * _OFFSET.size, self._offsets + row * _OFFSET.size))
        record = os.pread(self._file, end - start, start)
        fields, _, origin = record.partition(b"\n")
        values = json.loads(fields)
        values.insert(6, os.fsdecode(origin))
        return Example(*values)

    def prompt_key(self, row: int) -> int:
        return int(_OFFSET.unpack(os.pread(self._file, _OFFSET.size, self._keys + row * _OFFSET.size))[0])

    def prompt_keys(self) -> Iterator[int]:
        for first in range(0, self.rows, _KEYS_AT_ONCE):
            count = min(_KEYS_AT_ONCE, self.rows - first)
            yield from struct.unpack(f"<{count}Q", os.pread(self._file, 8 * count, self._keys + 8 * first))


def _write(source: Source, file: BinaryIO) -> None:
    file.truncate(0)
    digest = sha256()
    rows = 0
    kinds: dict[Hashable, int] = {}
    tasks = set()
    end = file.write(bytes(_OFFSET.size))
    with tempfile.TemporaryFile() as offsets, tempfile.TemporaryFile() as keys:
        offsets.write(_OFFSET.pack(end))
        for row in source:
            values = [row.messages, row.answer, row.chosen, row.rejected, row.tools, row.extra]
            if row.prefill or row.chat_template_kwargs or row._task:
                values += [row.prefill, row.chat_template_kwargs]
            if row._task:
                values.append(row._task)
            # The origin stays out of the digest: the same rows in another place are the same data.
            fields = _ENCODE(values).encode()
            digest.update(fields)
            end += file.write(b"%b\n%b" % (fields, os.fsencode(row.origin)))
            offsets.write(_OFFSET.pack(end))
            keys.write(prompt_key(row))
            if len(kinds) < _MOST_KINDS or row._task not in tasks:
                kinds.setdefault(kind_of(row), rows)
                tasks.add(row._task)
            rows += 1
        for part in (offsets, keys):
            part.seek(0)
            shutil.copyfileobj(part, file)
    start = file.tell()
    summary = {"rows": rows, "fingerprint": digest.hexdigest(), "notes": source.notes}
    summary |= {"total": rows + source.skimmed if source.has_ended else None, "kinds": list(kinds.values())}
    file.write(_ENCODE(summary).encode())
    file.seek(0)
    file.write(_OFFSET.pack(start))
