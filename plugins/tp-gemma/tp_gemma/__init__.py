"""Gemma 3's and Gemma 4's language models. The login node imports this module, so only `modules` imports torch."""

import tp
from tp.families import ModelFamily
from tp_gemma import gemma3, gemma4
from tp_gemma.gemma3 import shape as shape


@tp.hookimpl
def tp_model_families() -> list[ModelFamily]:
    return [gemma3.FAMILY, *gemma4.FAMILIES]
