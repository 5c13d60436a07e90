"""An exported model's tokenizer, chat template and end tokens.

A base model has learned to end a reply with the template's token, which its own files do not name. Each program looks
for that in another file, so it goes into all of them.
"""

import json
import shutil
from pathlib import Path
from typing import Any

from tp.data.tokens import ChatTokenizer

_COMPANIONS = ("*token*.json", "*.model", "vocab.*", "merges.txt", "chat_template.*", "*processor_config.json")


def write_tokenizer(tokenizer: ChatTokenizer, model: Path, folder: Path) -> None:
    for file in (file for pattern in _COMPANIONS for file in tokenizer.folder.glob(pattern)):
        shutil.copyfile(file, folder / file.name)
    if tokenizer.template:
        (folder / "chat_template.jinja").write_text(tokenizer.template)
    generation = _read(model / "generation_config.json") | {"eos_token_id": tokenizer.end_ids}
    generation.pop("_from_model_config", None)
    _write(folder / "generation_config.json", generation)
    # A template that writes eos_token would render otherwise with another.
    if (
        tokenizer.closing_id is None
        or tokenizer.closing_id == tokenizer.end_ids[0]
        or "eos_token" in tokenizer.chat.source
    ):
        return
    closing = tokenizer.decode([tokenizer.closing_id], keep_end=True)
    for file in (folder / "tokenizer_config.json", folder / "special_tokens_map.json"):
        if file.exists():
            _write(file, _read(file) | {"eos_token": closing})


def name_end_tokens(config: dict[str, Any], tokenizer: ChatTokenizer) -> None:
    """In a model's config.json."""
    section = config.get("text_config") or config
    named = section.get("eos_token_id")
    if tokenizer.closing_id not in (None, *(named if isinstance(named, list) else [named])):
        for part in (section, config):
            part["eos_token_id"] = tokenizer.end_ids


def _read(file: Path) -> dict[str, Any]:
    return dict(json.loads(file.read_bytes())) if file.exists() else {}


def _write(file: Path, values: dict[str, Any]) -> None:
    file.write_text(json.dumps(values, indent=2))
