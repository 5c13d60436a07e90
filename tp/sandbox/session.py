"""The job's side of one sandbox."""

import json
import select
import subprocess
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from tp.errors import InputError
from tp.sandbox.command import FIX, python_command

if TYPE_CHECKING:
    from tp.sandbox.config import SandboxOptions

_START_SECONDS = 60
_GRACE_SECONDS = 10
End = Literal["finished", "exited", "failed", "time", "memory", "processes", "output", "crashed"]


@dataclass(frozen=True)
class Result:
    end: End
    """``finished`` has reached the end of its checks or its cell. ``exited`` and ``failed`` have left, with a status
    of 0 or another. The others name the limit that was passed, or say that the sandbox itself has gone."""
    stdout: str = ""
    stderr: str = ""


class Sandbox:
    """Its runs share one /tmp. Raises `InputError` where none can start."""

    def __init__(self, options: "SandboxOptions") -> None:
        self._seconds = options.seconds
        command, variables, packages = python_command(unconfined=options.sandbox == "none")
        limits = json.dumps(options.model_dump() | {"packages": packages})
        self._folder = tempfile.TemporaryDirectory(prefix="tp-code-", ignore_cleanup_errors=True)
        pipes: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        self._process = subprocess.Popen(
            [*command, "-s", "-c", _inside(), limits], env=variables, cwd=self._folder.name, **pipes
        )
        if self._reply(_START_SECONDS) is None:
            said = " ".join(self.close().split())[-300:] or "it did not answer"
            raise InputError(f"no sandbox can start here ({said}); {FIX}")

    def run_program(self, source: str, stdin: str) -> Result:
        return self._ask({"source": source, "stdin": stdin})

    def run_checks(self, source: str, checks: str) -> Result:
        """The checks see what the source has defined."""
        return self._ask({"source": source, "checks": checks})

    def run_cell(self, source: str) -> Result:
        """As in a notebook: names stay, until a cell passes a limit or exits."""
        return self._ask({"cell": source})

    def close(self) -> str:
        """Returns what the sandbox itself has said."""
        try:
            _, said = self._process.communicate(timeout=1)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
            said = b""
        self._folder.cleanup()
        return bytes(said).decode(errors="replace")

    def _ask(self, request: dict[str, str]) -> Result:
        assert self._process.stdin
        with suppress(BrokenPipeError):
            self._process.stdin.write(json.dumps(request).encode() + b"\n")
            self._process.stdin.flush()
        reply = self._reply(self._seconds + _GRACE_SECONDS)
        if reply is None:
            self._process.kill()
            return Result("crashed")
        return Result(**reply)

    def _reply(self, seconds: float) -> Any:
        assert self._process.stdout
        waiting = select.poll()
        waiting.register(self._process.stdout)
        line = self._process.stdout.readline() if waiting.poll(1000 * seconds) else b""
        return json.loads(line) if line.endswith(b"\n") else None


@cache
def _inside() -> str:
    """It goes on the command line, since the sandbox sees none of tp's files."""
    return Path(__file__).with_name("inside.py").read_text(encoding="utf-8")
