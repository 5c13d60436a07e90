"""Recognises secrets, so that none is copied into a run directory."""

import os
import re
from collections.abc import Iterator
from typing import Any

from tp.config.node import Key, Node, dotted
from tp.config.problems import Problem

SECRET_TEXT = re.compile(
    r"-----BEGIN [A-Z ]*PRIVATE KEY-----|\b(hf_[A-Za-z0-9]{30,}|sk-[\w-]{32,}|gh[pousr]_\w{30,}|AKIA[A-Z0-9]{16})\b"
)
SECRET_NAME = re.compile(r"(^|_)(TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS|(API|ACCESS|SECRET|PRIVATE)_?KEY)$", re.I)
"""Of an environment variable."""
# In capitals, as variables are: eos_token is no secret.
_SECRET_KEY = re.compile(r"(^|[._])(TOKEN|SECRET|PASSWORD|(API|ACCESS|SECRET)_KEY|api_key|password)$")


def is_secret(key: str, value: Any) -> bool:
    if not isinstance(value, str) or value in ("", "null", "EMPTY"):  # EMPTY is what a local vLLM server takes
        return False
    return bool(SECRET_TEXT.search(value) or (_SECRET_KEY.search(key) and "${" not in value))


def find_secrets(node: Node, key: Key = ()) -> Iterator[Problem]:
    if isinstance(node.value, str) and is_secret(dotted(key), node.value):
        fix = "write ${oc.env:NAME} and export NAME instead"
        yield Problem(node.place, key, f"{dotted(key)} looks like a secret, which runs would store; {fix}")
    for part, child in node.children().items():
        yield from find_secrets(child, (*key, part))


def masked(text: str) -> str:
    """An error may quote a token from the environment, or a file name that is not Unicode."""
    for name, value in os.environ.items():
        if SECRET_NAME.search(name) and len(value) >= 8:
            text = text.replace(value, f"${name}")
    return text.encode(errors="backslashreplace").decode()
