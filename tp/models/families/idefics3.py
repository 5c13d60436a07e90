"""SmolVLM, whose architecture is called Idefics3: a Llama behind a vision tower."""

from collections import ChainMap
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tp.errors import InputError
from tp.families import ModelFamily, ModelShape
from tp.models.families import llama

# Older configs leave out what equals Llama's defaults.
_DEFAULTS = {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32, "max_position_embeddings": 2048}
_TOWER = ("model.vision_model.*", "model.connector.*")
_HARMLESS_KEYS = (*llama.HARMLESS_KEYS, "vision_config", "scale_factor", "pixel_shuffle_factor", "perceiver_config")


def shape(config: Mapping[str, Any]) -> ModelShape:
    text = ChainMap(config["text_config"], _DEFAULTS)
    kind = text.get("model_type", "llama")
    if kind != "llama":
        raise InputError(f"the model's language model is a {kind}, and tp supports only llama there")
    outer = {"model_type": config["model_type"], "tie_word_embeddings": config.get("tie_word_embeddings", False)}
    model = llama.shape(text.new_child(outer))
    return replace(model, prefix="model.text_model.", vision="smolvlm", unused_tensors=_TOWER)


FAMILY = ModelFamily("idefics3", shape, _HARMLESS_KEYS)
