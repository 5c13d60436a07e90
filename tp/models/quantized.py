"""The quantized forms that tp reads: which tensors of the files make up which tensor of the model.

- ``fp8``: ``NAME`` in float8, with a factor for each block of it in ``NAME_scale_inv``.
- ``mxfp4``: ``NAME_blocks`` [experts, outputs, groups, 16], with two numbers in each byte, and an exponent for each
  group in ``NAME_scales``. The model's ``NAME`` is [experts, inputs, outputs].
"""

from collections.abc import Mapping
from typing import Any

from tp.errors import InputError

KEY = "quantization_config"
FP8_SCALES = "_scale_inv"
MXFP4_BLOCKS, MXFP4_SCALES = "_blocks", "_scales"
Shapes = dict[str, tuple[int, ...]]


def method(config: Mapping[str, Any]) -> str | None:
    """None for a model that is not quantized. Raises `InputError` for a form that tp does not read."""
    settings = config.get(KEY)
    if not settings:
        return None
    name = settings.get("quant_method") if isinstance(settings, dict) else None
    if name == "mxfp4" or (name == "fp8" and settings.get("weight_block_size")):
        return str(name)
    raise InputError(
        f"the model sets {KEY} with the method {name}, and tp reads only mxfp4, and fp8 in blocks; "
        "choose the unquantized model"
    )


def model_shapes(stored: Shapes, config: Mapping[str, Any]) -> Shapes:
    """The model's tensors, from those in the files."""
    kind = method(config)
    shapes = dict(stored)
    for name, shape in stored.items():
        if kind == "fp8" and name + FP8_SCALES in stored:
            blocks = [-(-size // block) for size, block in zip(shape[-2:], fp8_block(config), strict=False)]
            _require_scales(name + FP8_SCALES, shapes.pop(name + FP8_SCALES), (*shape[:-2], *blocks))
        elif kind == "mxfp4" and name.endswith(MXFP4_BLOCKS) and len(shape) == 4:
            whole = name.removesuffix(MXFP4_BLOCKS)
            _require_scales(whole + MXFP4_SCALES, shapes.pop(whole + MXFP4_SCALES, ()), shape[:3])
            experts, outputs, groups, packed = shapes.pop(name)
            shapes[whole] = (experts, 2 * groups * packed, outputs)
    return shapes


def fp8_block(config: Mapping[str, Any]) -> tuple[int, int]:
    rows, columns = config[KEY]["weight_block_size"]
    return rows, columns


def _require_scales(name: str, found: tuple[int, ...], wanted: tuple[int, ...]) -> None:
    if found != wanted:
        has = f"is {list(found)}" if found else "is missing"
        raise InputError(f"the model's {name} {has}, and its {KEY} implies {list(wanted)}; download the model again")
