"""SmolVLM, whose architecture is called Idefics3: a Llama behind a vision tower."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tp.errors import InputError
from tp.families import ModelFamily, ModelShape
from tp.models.families import llama

# Older configs leave out what equals Llama's defaults.
_DEFAULTS = {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32, "max_position_embeddings": 2048}


def shape(config: Mapping[str, Any]) -> ModelShape:
    text = _DEFAULTS | config["text_config"]
    kind = text.get("model_type", "llama")
    if kind != "llama":
        raise InputError(f"the model's language model is a {kind}, and tp supports only llama there")
    return replace(llama.shape({**text, **config}), prefix="model.text_model.", vision="smolvlm")


FAMILY = ModelFamily("idefics3", shape)
