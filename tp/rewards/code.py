"""The reward ``code``: runs a completion's last code block against the row's tests, in a sandbox."""

import re
import textwrap
from contextlib import closing
from typing import Any

from tp.data.thinking import after_thinking
from tp.extend.reward import Completion
from tp.rewards.code_tests import cases_of, checks_of
from tp.sandbox.config import SandboxOptions
from tp.sandbox.session import Sandbox

_FENCED = re.compile(r"^([^\n`]*)```+[ \t]*([\w+#-]*)[^\n`]*\n(.*?)^[ \t]*```", re.DOTALL | re.MULTILINE)
_PYTHON = ("python", "python3", "py")


def code(completion: Completion, **options: Any) -> float | None:
    """None for a row that has no tests."""
    checks = checks_of(completion.extra)
    cases = cases_of(completion.extra, completion.answer)
    if checks is None and not cases:
        return None
    source = last_block(completion.text)
    if source is None:
        return 0.0
    with closing(Sandbox(SandboxOptions(**options))) as sandbox:
        if checks is not None and sandbox.run_checks(source, checks).end != "finished":
            return 0.0
        for given, expected in cases:  # the expected output never enters the sandbox
            result = sandbox.run_program(source, given)
            if result.end != "exited" or _lines(result.stdout) != _lines(expected):
                return 0.0
    return 1.0


def last_block(text: str) -> str | None:
    """Of Python, after any thinking. One that names no language counts where none says Python."""
    fenced = _FENCED.findall(after_thinking(text))
    blocks = [body for _, language, body in fenced if language.lower() in _PYTHON]
    blocks = blocks or [body for _, language, body in fenced if not language]
    return textwrap.dedent(blocks[-1]) if blocks else None


def _lines(text: str) -> list[list[str]]:
    return [line.split() for line in text.strip().splitlines()]
