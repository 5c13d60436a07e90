"""Reads a model's dimensions from its config.json."""

import json
from pathlib import Path

from tp.config.schema import Context
from tp.errors import InputError
from tp.extend.family import ModelShape
from tp.extend.registry import components
from tp.plan import hub


def read_shape(folder: Path) -> ModelShape:
    file = folder / "config.json"
    try:
        config = json.loads(file.read_bytes())
        kind = config["model_type"]
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(f"{file} is missing or is no model's config; give the folder of a saved model") from None
    families = components("model_families")
    if kind not in families:
        raise InputError(
            f"the architecture {kind} is not supported; tp trains {', '.join(sorted(families))}, "
            "and docs/models.md shows how to add one"
        )
    try:
        shape: ModelShape = families[kind].shape(config)
    except KeyError as error:
        raise InputError(f"{file} lacks {error}; save the model again with transformers") from None
    return shape


def known_shape(name: str, context: Context) -> ModelShape | None:
    """The shape, if it can be had without the network."""
    folder = hub.cached_folder(name, context)
    return read_shape(folder) if folder else None
