"""Recognises secrets, so that none is copied into a run directory."""

import re
from typing import Any

SECRET_TEXT = re.compile(
    r"-----BEGIN [A-Z ]*PRIVATE KEY-----|\b(hf_[A-Za-z0-9]{30,}|sk-[\w-]{32,}|gh[pousr]_\w{30,}|AKIA[A-Z0-9]{16})\b"
)
# In capitals, as variables are: eos_token is no secret.
_SECRET_KEY = re.compile(r"(^|[._])(TOKEN|SECRET|PASSWORD|(API|ACCESS|SECRET)_KEY|api_key|password)$")


def is_secret(key: str, value: Any) -> bool:
    if not isinstance(value, str) or value in ("", "null", "EMPTY"):  # EMPTY is what a local vLLM server takes
        return False
    return bool(SECRET_TEXT.search(value) or (_SECRET_KEY.search(key) and "${" not in value))
