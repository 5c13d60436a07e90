"""The README of an export: what the model was trained from, on what, and how."""

import json
import re
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import yaml

from tp import __version__
from tp.config.layers import overridden_key
from tp.results.export_classifier import usage
from tp.results.weights import Weights
from tp.runs.compare import flatten
from tp.runs.pins import TRAINING_DATA, VALIDATION_DATA, Pins
from tp.runs.records import Attempt, Launch
from tp.runs.run import Run

_PRIVATE = re.compile(r"(cluster|logger)\..*|project|.*(url|api_key\w*|headers\..*)")
"""Keys about the site and its services, which say nothing of the training. A card is published."""
_ABSOLUTE_PATH = re.compile(r"(?<![^\s\"\[])~?/(?:[^/\"\n,]+/)+")


def model_card(run: Run, weights: Weights, adapter: bool) -> str:
    assert weights.checkpoint is not None
    base = Path(weights.model_name).name if Path(weights.model_name).is_absolute() else weights.model_name
    header: dict[str, Any] = {
        "library_name": "peft" if adapter else "transformers",
        "tags": ["tp", run.record.method.split("/")[-1]],
    }
    header |= {"base_model": base} if "/" in base else {}
    settings = flatten(run.config().values)
    if hosted := [value for key, value in settings.items() if key.endswith("dataset_name") and _is_hub_id(value)]:
        header["datasets"] = list(dict.fromkeys(hosted))
    rows = [f"| `{name}` | {value:.4g} |\n" for name, value in weights.checkpoint.metrics.items() if "val/" in name]
    return (
        f"---\n{yaml.safe_dump(header)}---\n\n# {run.record.experiment}\n\n"
        f"{'A LoRA adapter for ' if adapter else ''}`{base}`, trained for {weights.checkpoint.step} steps by "
        f"`{run.record.method}` with tp {__version__}, in the run `{run.id}`.\n"
        + (usage(weights.shape.family) if weights.shape.head == "scalar" else "")
        + _template_arguments(weights)
        + _changed_config(weights, adapter)
        + ("\n| Metric | Value |\n|---|---|\n" + "".join(rows) if rows else "")
        + _data(run)
        + _settings(run, weights.checkpoint.step, settings)
    )


def _is_hub_id(name: Any) -> bool:
    return isinstance(name, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) is not None


def _data(run: Run) -> str:
    pins = Pins.of(run.dir).inputs
    rows = [
        f"| {what.removeprefix('the ').capitalize()} | {_code(pins[what].source)} | `{pins[what].fingerprint}` |\n"
        for what in (TRAINING_DATA, VALIDATION_DATA)
        if what in pins
    ]
    return "\n## Data\n\n| Part | From | Fingerprint |\n|---|---|---|\n" + "".join(rows) if rows else ""


def _settings(run: Run, step: int, settings: dict[str, Any]) -> str:
    """``settings`` are those of the run's latest launch, which may have come after that step."""
    attempts = [attempt for attempt in run.history().attempts if (attempt.checkpoint or 0) < step]
    launch = run.record.launches[attempts[-1].launch] if attempts else run.launch  # the one that took the step
    changed_since = _keys_set(launch, run.launch)
    rows = [
        f"| {_code(key)} | {_code(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))} |\n"
        for key, value in settings.items()
        if value not in (None, [], {}) and not _PRIVATE.fullmatch(key) and not _is_under(key, changed_since)
    ]
    origin = run.record.init_from
    began = f" It began from step {origin.step} of the run `{Path(origin.dir).name}`." if origin else ""
    left_out = " Keys that are null are left out."
    if changed_since:
        left_out += f" So is what the run changed after this step: {', '.join(map(_code, changed_since))}."
    return (
        f"\n## Settings\n\nIt ran on `{launch.profile}`.{began}{_changes_on_the_way(run, attempts)}{left_out}\n\n"
        "| Key | Value |\n|---|---|\n" + "".join(rows)
    )


def _changes_on_the_way(run: Run, attempts: Sequence[Attempt]) -> str:
    """A sentence for each resume among these attempts that set keys."""
    launches = run.record.launches
    words = ""
    for earlier, later in pairwise(attempts):
        if keys := _keys_set(launches[earlier.launch], launches[later.launch]):
            words += f" Up to step {later.checkpoint or 0}, it had other values for {', '.join(map(_code, keys))}."
    return words


def _keys_set(earlier: Launch, later: Launch) -> list[str]:
    keys = dict.fromkeys(map(overridden_key, later.overrides_since(earlier)))
    return [key for key in keys if not _PRIVATE.fullmatch(key)]


def _is_under(key: str, sections: Sequence[str]) -> bool:
    return any(f"{key}.".startswith(f"{section}.") for section in sections)


def _code(text: str) -> str:
    """For a cell of a table: as text, on one line, and without the folders of this machine."""
    text = _ABSOLUTE_PATH.sub("", text).replace("\n", "\\n").replace("\r", "\\r").replace("|", "\\|")
    if "`" not in text:
        return f"`{text or ' '}`"
    fence = "`" * (max(map(len, re.findall("`+", text))) + 1)
    return f"{fence} {text} {fence}"


def _changed_config(weights: Weights, adapter: bool) -> str:
    if not weights.overrides:
        return ""
    where = "Make them in the base model too" if adapter else "Its own has them"
    return f"\nIt was trained with these changes to config.json. {where}: `{json.dumps(weights.overrides)}`.\n"


def _template_arguments(weights: Weights) -> str:
    arguments = weights.tokenizer.chat_template_kwargs
    if not arguments:
        return ""
    keywords = "".join(f", {name}={value!r}" for name, value in arguments.items())
    return (
        "\nIt was trained with these arguments of the chat template. Give them whenever you prompt it:\n\n"
        f"```python\ntokenizer.apply_chat_template(messages, add_generation_prompt=True{keywords})\n```\n\n"
        f'In a request to vLLM\'s server, that is `"chat_template_kwargs": {json.dumps(arguments)}`.\n'
    )
