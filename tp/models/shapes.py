"""Reads a model's dimensions from its config.json."""

import json
import re
from contextlib import suppress
from dataclasses import replace
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml

from tp.config.schema import Context
from tp.errors import InputError
from tp.extend.family import ModelShape
from tp.extend.model_config import ModelConfig
from tp.extend.registry import components, install_command, missing
from tp.models import hub
from tp.models.headers import tensor_names


def read_shape(folder: Path) -> ModelShape:
    shape = translate(folder, ModelConfig(read_config(folder)))
    if not shape.other_prefixes:
        return shape
    names = tensor_names(folder)
    prefix = next((one for one in shape.other_prefixes if f"{one}embed_tokens.weight" in names), shape.prefix)
    return replace(shape, prefix=prefix)


def read_config(folder: Path) -> dict[str, Any]:
    file = folder / "config.json"
    with suppress(OSError, ValueError):
        config = json.loads(file.read_bytes())
        if isinstance(config, dict) and isinstance(config.get("model_type"), str):
            return config
    if (folder / "adapter_config.json").exists():
        raise InputError(f"{folder} holds a LoRA adapter, and no model; merge it, as `tp export --merge` does")
    raise InputError(f"{file} is missing or is no model's config; give the folder of a saved model")


def translate(folder: Path, config: ModelConfig) -> ModelShape:
    file = folder / "config.json"
    kind = config["model_type"]
    families = components("model_families")
    if kind not in families:
        if kind == "gemma3_text":
            raise missing(
                "model_families", kind, f"Gemma 3 needs a plugin; install it with {install_command('tp-gemma')}"
            )
        known = f"tp trains {', '.join(sorted(families))}, and docs/families.md shows how to add one"
        raise missing("model_families", kind, f"the architecture {kind} is not supported; {known}")
    try:
        shape: ModelShape = families[kind].shape(config)
    except KeyError as error:
        raise InputError(f"{file} lacks {error}; save the model again with transformers") from None
    except (TypeError, ValueError, AttributeError, IndexError, ZeroDivisionError) as error:
        raise InputError(f"{file} has a wrong value ({error}); save the model again with transformers") from None
    return shape


def known_shape(name: str, context: Context) -> ModelShape | None:
    """The shape, if it can be had without the network."""
    folder = hub.cached_folder(name, context)
    return read_shape(folder) if folder else shipped_shape(name)


def check_sampling(shape: ModelShape | None) -> None:
    if shape and shape.sampling_fault:
        raise InputError(f"tp cannot sample from this model: {shape.sampling_fault}; use it only for SFT or DPO")


def is_shipped_exactly(name: str) -> bool:
    """Otherwise a shipped shape is that of a sibling, such as the base model, which may have other positions."""
    return name in _shipped()


def shipped_shape(name: str, **changes: Any) -> ModelShape | None:
    """It has the real sizes, and defaults for the rest. ``changes`` are other values for keys of config.json."""
    config = _shipped().get(re.sub("-(Instruct|Base)$", "", name))
    if config is None:
        return None
    shape: ModelShape = components("model_families")[config["model_type"]].shape(config | changes)
    return shape


@cache
def _shipped() -> dict[str, Any]:
    text = (files("tp.recipes") / "shapes.yaml").read_text(encoding="utf-8")
    return dict(yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)))
