"""Reads a model's dimensions from its config.json."""

import json
import re
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml

from tp.config.schema import Context
from tp.errors import InputError
from tp.extend.family import DeltaNetShape, ExpertShape, ModelShape
from tp.extend.registry import components
from tp.models import hub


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
    except (TypeError, AttributeError, ZeroDivisionError) as error:
        raise InputError(f"{file} has a wrong value ({error}); save the model again with transformers") from None
    for name in ("layers", "hidden", "ffn", "heads", "kv_heads", "head_dim", "vocab"):
        if type(size := getattr(shape, name)) is not int or size < 1:
            raise InputError(f"{file} gives {size!r} for the model's {name}; a size is a whole number from 1")
    return shape


def known_shape(name: str, context: Context) -> ModelShape | None:
    """The shape, if it can be had without the network."""
    folder = hub.cached_folder(name, context)
    return read_shape(folder) if folder else shipped_shape(name)


def check_sampling(shape: ModelShape | None) -> None:
    if shape and shape.sampling_fault:
        raise InputError(f"tp cannot sample from this model: {shape.sampling_fault}; use it only for SFT or DPO")


def shipped_shape(name: str) -> ModelShape | None:
    """Enough to count and to plan by, and not to build a model from."""
    if (given := _shipped().get(re.sub("-(Instruct|Base)$", "", name))) is None:
        return None
    fields = {"norm_eps": 0.0, "rope": {}, **given}
    if experts := given.get("experts"):
        fields["experts"] = ExpertShape(**experts)
    if net := dict(given.get("delta_net", {})):
        period = net.pop("period")
        layers = frozenset(layer for layer in range(given["layers"]) if (layer + 1) % period)
        fields["delta_net"] = DeltaNetShape(layers=layers, **net)
    return ModelShape(**fields)


@cache
def _shipped() -> dict[str, Any]:
    text = (files("tp.recipes") / "shapes.yaml").read_text(encoding="utf-8")
    return dict(yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)))
