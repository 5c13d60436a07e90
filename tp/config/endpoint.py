"""An OpenAI-compatible endpoint's address and key. The key gets into no stored config and no error."""

import os
import re
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator


def _is_variable(name: str) -> str:
    if not re.fullmatch("[A-Z_][A-Z0-9_]*", name):  # it may be the key, so it is not shown
        raise ValueError("should be the name of a variable, such as JUDGE_KEY, and not the key itself")
    return name


def _is_address(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("should be an address such as http://judge-node:8000/v1")
    if parts.username or parts.password or parts.query:
        raise ValueError("must hold no password or query, as configs are stored; use api_key_env")
    return url.rstrip("/").removesuffix("/chat/completions")


Address = Annotated[str, AfterValidator(_is_address)]
KeyVariable = Annotated[str, AfterValidator(_is_variable)]


def api_key(variable: str | None) -> str:
    """Empty where the variable is not set. With no variable it is a dummy, or the client would send OPENAI_API_KEY."""
    return os.environ.get(variable, "").strip() if variable else "none"


def masked(error: Exception, variable: str | None) -> str:
    """Its text without the key, which some endpoints repeat in their refusal."""
    return str(error).replace(key, "***") if variable and (key := api_key(variable)) else str(error)
