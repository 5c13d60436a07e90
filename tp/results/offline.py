"""Tells lm-eval's libraries that this node is offline. They would wait out several time-outs for each data set."""

import os
import sys

from huggingface_hub import constants, get_session

_SECONDS = 5
_SWITCHES = {
    "HF_HUB_OFFLINE": ("huggingface_hub.constants", "HF_HUB_OFFLINE"),
    "HF_DATASETS_OFFLINE": ("datasets.config", "HF_HUB_OFFLINE"),
    "HF_EVALUATE_OFFLINE": ("evaluate.config", "HF_EVALUATE_OFFLINE"),
}
"""Each variable, and where a library keeps the value that it had on import."""


def use_cache_if_offline() -> bool:
    """Whether it is. A variable that the user has set stays, and HF_HUB_OFFLINE saves asking."""
    told = os.environ.get("HF_HUB_OFFLINE")
    offline = _is_true(told) if told else constants.HF_HUB_OFFLINE or not _hub_answers()
    if not offline:
        return False
    for variable, (module, name) in _SWITCHES.items():
        value = os.environ.setdefault(variable, "1")
        if module in sys.modules:
            setattr(sys.modules[module], name, _is_true(value))
    return True


def _is_true(value: str) -> bool:
    return value.upper() in constants.ENV_VARS_TRUE_VALUES


def _hub_answers() -> bool:
    try:
        return get_session().head(constants.ENDPOINT, timeout=_SECONDS).status_code < 500
    except Exception:  # which client raises it depends on the version of huggingface_hub
        return False
