"""Whether the model that tp would train from a folder is the one that transformers would load from it."""

import re
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from tp.config.schema import Finding
from tp.errors import InputError, suggest
from tp.extend.blocks import Attention
from tp.extend.family import ModelShape
from tp.extend.model_config import ModelConfig
from tp.extend.registry import components
from tp.models import quantized
from tp.models.headers import StoredTensor, stored_tensors
from tp.models.overrides import of_language_model, overridden, rope_faults, type_faults
from tp.models.shapes import Overrides, read_config, translate
from tp.models.shards import SCALAR_HEAD, weight_map

_FLOATS = ("BF16", "F16", "F32", "F64")
_HEAD = "lm_head.weight"
_BOOKKEEPING = (
    *("_*", "*_version", "unsloth*", "transformers.js_config", "architectures", "model_type", "name_or_path"),
    *("dtype", "torch_dtype", "use_bfloat16", "use_cache", "initializer_range", "gradient_checkpointing"),
    *("*_token_id", "*_token_index", "tokenizer_*", "id2label", "label2id", "num_labels", "problem_type"),
    *("return_dict*", "output_*", "attn_implementation", "chunk_size_feed_forward", "tie_word_embeddings"),
    # Settings of generation, which older releases of transformers kept here.
    *("max_length", "min_length", "do_sample", "temperature", "top_k", "top_p", "typical_p", "*_penalty", "num_beam*"),
    *("num_return_sequences", "early_stopping"),
)
_OF_THE_COMPUTATION = re.compile(
    r"scal|multiplier|cap|clip|rope|rotary|window|norm|bias|attention|attn|act|expert|moe|quant|compress|layer|head|"
    r"logit|embed|causal|residual|position"
)


def config_faults(folder: Path, overrides: Overrides = None) -> Iterator[Finding]:
    """Keys that the family neither reads nor declares harmless. One that sounds like arithmetic is an error."""
    file = folder / "config.json"
    given = read_config(folder, overrides)
    config = ModelConfig(given)
    shape = translate(folder, config)
    for warning in shape.warnings:
        yield Finding("", f"{file}: {warning}", warning=True)
    harmless = (*_BOOKKEEPING, *components("model_families")[given["model_type"]].harmless_keys)
    unread = [key for key in _set_keys(given) if key not in config.read]
    unread = [key for key in unread if not _matches(key.removeprefix("text_config."), harmless)]
    unread = [key for key in unread if key.removeprefix("text_config.") not in of_language_model(overrides or {})]
    if method := quantized.method(given):
        notice = (
            f"{folder} is in {method.upper()}; tp dequantises it as it loads, and trains and exports it unquantized"
        )
        yield Finding("", notice, warning=True)
    if computing := [key for key in unread if _OF_THE_COMPUTATION.search(key.removeprefix("text_config."))]:
        ignored = f"{file} sets {', '.join(computing)}, which tp would not follow in a {shape.family} model"
        yield Finding("", f"{ignored}; if the model does not need that, remove it there")
    elif unread:
        yield Finding("", f"{file} sets {', '.join(unread)}, which tp ignores", warning=True)
    if (folder / "hf_quant_config.json").exists():
        yield Finding("", f"{folder} is quantized, as its hf_quant_config.json says; choose the unquantized model")
    if (folder / "adapter_config.json").exists():
        yield Finding("", f"{folder} also holds a LoRA adapter, which tp would not apply; merge it, or move it away")


def override_faults(folder: Path, given: Mapping[str, Any], overrides: Mapping[str, Any]) -> Iterator[str]:
    """``given`` is the model's own config. An override that its family does not read would change nothing."""
    changed = overridden(given, overrides)
    if wrong_types := list(type_faults(given, changed)):
        yield from wrong_types
        return
    config = ModelConfig(changed)
    try:
        shape = translate(folder, config)
    except InputError as error:
        yield f"with these changes, {str(error).removesuffix('; save the model again with transformers')}"
        return
    read = {key.removeprefix("text_config.") for key in config.read} - {"model_type", quantized.KEY}
    for key in of_language_model(overrides):
        if key not in read and key not in ("rope_scaling", "rope_parameters"):
            yield f"a {shape.family} model has no setting {key} that tp can change; {suggest(key, read)}"
    if _tensor_shapes(shape) != _tensor_shapes(translate(folder, ModelConfig(dict(given)))):
        yield "these changes give the model other tensors than its weights have; leave its sizes as they are"
    yield from dict.fromkeys(rope_faults(overrides, [block.rotary.parameters for block in shape.blocks(Attention)]))


def _set_keys(config: dict[str, Any]) -> Iterator[str]:
    """Without those that are off, and those that only repeat the text config's."""
    text = config.get("text_config") or {}
    yield from (key for key, value in config.items() if _is_on(key, value) and value != text.get(key))
    yield from (f"text_config.{key}" for key, value in text.items() if _is_on(key, value))


def _is_on(key: str, value: Any) -> bool:
    return value is False if key == "is_causal" else bool(value)


def require_weights(folder: Path, shape: ModelShape) -> None:
    """Raises `InputError` unless the files are whole, and hold exactly the tensors of this shape."""
    stored = stored_tensors(folder)
    shapes = quantized.model_shapes({name: tensor.shape for name, tensor in stored.items()}, read_config(folder))
    scales = stored.keys() - shapes.keys()
    for name, tensor in stored.items():
        is_dequantised = name not in shapes or name + quantized.FP8_SCALES in scales
        if tensor.dtype not in _FLOATS and not is_dequantised and not _matches(name, shape.unused_tensors):
            raise InputError(f"{folder} is quantized: its {name} is {tensor.dtype}; choose the unquantized model")
    needed = {source.name: source.shape for weight in weight_map(shape) for source in weight.sources}
    if SCALAR_HEAD not in stored:  # a new one starts at zero
        needed.pop(SCALAR_HEAD, None)
    unused = [name for name in shapes if name not in needed and not _matches(name, shape.unused_tensors)]
    if _HEAD in unused and (shape.head == "scalar" or _is_copy(stored[_HEAD], stored, shape)):
        unused.remove(_HEAD)
    if SCALAR_HEAD in unused:
        raise InputError(f"{folder} is a reward model, which writes no text; name it in the reward reward_model")
    if missing := [name for name in needed if name not in shapes]:
        instead = f", and has {_some(unused)} instead" if unused else ""
        raise InputError(f"{folder} lacks {_some(missing)}, which its config.json implies{instead}; save it again")
    for name, wanted in needed.items():
        if shapes[name] != wanted:
            implied = f"its config.json implies {list(wanted)}"
            raise InputError(f"{folder}: {name} is {list(shapes[name])}, and {implied}; save the model again")
    if unused == [_HEAD]:
        raise InputError(
            f"{folder} has an {_HEAD} of its own, which would be lost; set tie_word_embeddings to false in config.json"
        )
    if unused:
        raise InputError(
            f"{folder} has {_some(unused)}, which a {shape.family} model of this config.json does not use; "
            "check that config.json belongs to these weights, or save the model without them"
        )


def _is_copy(head: StoredTensor, stored: dict[str, StoredTensor], shape: ModelShape) -> bool:
    """Some tied models store their embedding twice. transformers unties the two where they differ."""
    embedding = stored.get(f"{shape.prefix}embed_tokens.weight")
    return embedding is not None and (head.dtype != embedding.dtype or head.sample() == embedding.sample())


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _some(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1:,} more tensors"


def require_faithful(folder: Path, shape: ModelShape) -> None:
    for finding in config_faults(folder, shape._overrides):
        if not finding.warning:
            raise InputError(finding.message)
    require_weights(folder, shape)


def _tensor_shapes(shape: ModelShape) -> dict[str, tuple[int, ...]]:
    return {source.name: source.shape for weight in weight_map(shape) for source in weight.sources}
