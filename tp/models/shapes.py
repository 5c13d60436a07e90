"""Reads a model's dimensions from its config.json."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml

from tp.config.schema import Context
from tp.errors import InputError
from tp.extend.experts import Experts
from tp.extend.family import ModelShape
from tp.extend.model_config import ModelConfig
from tp.extend.registry import components, install_command, missing
from tp.models import hub, quantized
from tp.models.headers import tensor_names
from tp.models.overrides import overridden

Overrides = Mapping[str, Any] | None
_IN_TP_GEMMA = {"gemma3_text": "Gemma 3", "gemma4": "Gemma 4", "gemma4_text": "Gemma 4"}


def read_shape(folder: Path, overrides: Overrides = None) -> ModelShape:
    shape = translate(folder, ModelConfig(read_config(folder, overrides)))
    if shape.other_prefixes or shape.experts:
        shape = _as_stored(shape, tensor_names(folder))
    return replace(shape, _overrides=overrides) if overrides else shape


def _as_stored(shape: ModelShape, names: set[str]) -> ModelShape:
    """Where a model is saved in several forms, its files decide."""
    prefix = next((one for one in shape.other_prefixes if f"{one}embed_tokens.weight" in names), shape.prefix)
    specs = list(shape.layer_specs)
    for number, spec in enumerate(specs):
        if isinstance(spec.mlp, Experts):
            experts = f"{prefix}layers.{number}.{spec.mlp.tensor('experts').name}"
            if f"{experts}.down_proj" in names or f"{experts}.0.down_proj.weight" in names:
                specs[number] = replace(spec, mlp=replace(spec.mlp, stacked=f"{experts}.down_proj" in names))
    return replace(shape, prefix=prefix, layer_specs=tuple(specs))


def read_config(folder: Path, overrides: Overrides = None) -> dict[str, Any]:
    file = folder / "config.json"
    with suppress(OSError, ValueError):
        config = json.loads(file.read_bytes())
        if isinstance(config, dict) and isinstance(config.get("model_type"), str):
            return overridden(config, overrides or {})
    if (folder / "adapter_config.json").exists():
        raise InputError(f"{folder} holds a LoRA adapter, and no model; merge it, as `tp export --merge` does")
    raise InputError(f"{file} is missing or is no model's config; give the folder of a saved model")


def trained_config(folder: Path, overrides: Overrides) -> dict[str, Any]:
    """The config.json of the model as tp computes it: not quantized, and without the code that it may name."""
    config = read_config(folder, overrides)
    return {key: value for key, value in config.items() if key not in (quantized.KEY, "auto_map")}


def is_quantized(folder: Path) -> bool:
    return quantized.method(read_config(folder)) is not None


def translate(folder: Path, config: ModelConfig) -> ModelShape:
    file = folder / "config.json"
    kind = config["model_type"]
    families = components("model_families")
    if kind not in families:
        if kind in _IN_TP_GEMMA:
            fix = f"install it with {install_command('tp-gemma')}"
            raise missing("model_families", kind, f"{_IN_TP_GEMMA[kind]} needs a plugin; {fix}")
        known = f"tp trains {', '.join(sorted(families))}, and docs/families.md shows how to add one"
        raise missing("model_families", kind, f"the architecture {kind} is not supported; {known}")
    quantized.method(config)
    try:
        shape: ModelShape = families[kind].shape(config)
    except KeyError as error:
        raise InputError(f"{file} lacks {error}; save the model again with transformers") from None
    except (TypeError, ValueError, AttributeError, IndexError, ZeroDivisionError) as error:
        raise InputError(f"{file} has a wrong value ({error}); save the model again with transformers") from None
    return shape


def known_shape(name: str, context: Context, overrides: Overrides = None) -> ModelShape | None:
    """The shape, if it can be had without the network."""
    folder = hub.cached_folder(name, context)
    return read_shape(folder, overrides) if folder else shipped_shape(name, **(overrides or {}))


def check_sampling(shape: ModelShape | None) -> None:
    if shape and shape.sampling_fault:
        raise InputError(f"tp cannot sample from this model: {shape.sampling_fault}; use it only for SFT or DPO")


def known_config(name: str, context: Context) -> tuple[Path, dict[str, Any]] | None:
    """The model's own config, and where that is from."""
    if folder := hub.cached_folder(name, context):
        return folder, read_config(folder)
    config = _shipped_config(name)
    return (Path(name), config) if config else None


def is_shipped_exactly(name: str) -> bool:
    """Otherwise a shipped shape is that of a sibling, such as the base model, which may have other positions."""
    return name in _shipped()


def shipped_shape(name: str, **changes: Any) -> ModelShape | None:
    """It has the real sizes, and defaults for the rest. ``changes`` are other values for keys of config.json."""
    config = _shipped_config(name)
    if config is None:
        return None
    return translate(Path(name), ModelConfig(overridden(config, changes)))


def _shipped_config(name: str) -> dict[str, Any] | None:
    return _shipped().get(name) or _shipped().get(re.sub("-(Instruct|Base|Think|it)$", "", name))


@cache
def _shipped() -> dict[str, Any]:
    text = (files("tp.recipes") / "shapes.yaml").read_text(encoding="utf-8")
    return dict(yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)))
