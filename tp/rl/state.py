"""Checks a researcher's own state at the step that sets it, and not at a checkpoint hours later."""

import json
from typing import Any

from tp.errors import InputError

_FIX = "keep only plain numbers, texts, lists, and dicts whose keys are texts"


def saved_copy(state: Any, whose: str) -> Any:
    """The state as it would come back from a checkpoint, which must be the same."""
    try:
        copy = json.loads(json.dumps(state, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise InputError(f"{whose} cannot be saved: {error}; {_FIX}") from None
    if copy != state:
        raise InputError(f"{whose} would come back changed from a checkpoint; {_FIX}")
    return copy
