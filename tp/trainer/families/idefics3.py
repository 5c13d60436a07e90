"""SmolVLM, whose architecture is called Idefics3: a Llama behind a vision tower."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tp.errors import InputError
from tp.extend.family import ModelFamily, ModelShape
from tp.trainer.families import llama


def shape(config: Mapping[str, Any]) -> ModelShape:
    text = config["text_config"]
    if (kind := text.get("model_type", "llama")) != "llama":
        raise InputError(f"the model's language model is a {kind}, and tp supports only llama there")
    return replace(llama.shape({**text, **config}), prefix="model.text_model.", vision="smolvlm")


FAMILY = ModelFamily("idefics3", shape, llama.weights)
