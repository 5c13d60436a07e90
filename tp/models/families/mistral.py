"""Mistral: Llama, in some releases with one window for all layers."""

from dataclasses import replace

from tp.errors import InputError
from tp.families import ModelFamily, ModelShape
from tp.models.families import llama


def shape(config: llama.Config) -> ModelShape:
    if config.get("layer_types"):
        raise InputError("the model has layer_types, which makes it a Ministral; tp supports Mistral without them")
    return llama.uniform(config, replace(llama.attention(config), window=config.get("sliding_window", 4096)))


FAMILY = ModelFamily("mistral", shape)
