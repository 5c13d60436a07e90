"""The types of settings that name an OpenAI-compatible endpoint. Neither lets a key into a stored config."""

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
