"""``hf_config_overrides``: changes to a model's config.json, which trainer, sampler and export all take from here."""

from collections.abc import Iterator, Mapping
from typing import Any

from tp.errors import suggest

_ROPE, _OLDER_ROPE = "rope_parameters", "rope_scaling"
_TRAINED_LENGTH = "original_max_position_embeddings"
_OF_ANY_ROPE = ("rope_type", "type", "rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")
_OF_ROPE_TYPE = {
    "linear": ("factor",),
    "proportional": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", _TRAINED_LENGTH),
    "yarn": (
        *("factor", "attention_factor", "beta_fast", "beta_slow"),
        *("mscale", "mscale_all_dim", "truncate", _TRAINED_LENGTH),
    ),
}
_FULL = "full_attention"
_LAYER_TYPES = (_FULL, "sliding_attention")


def overridden(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Mappings merge. The keys of a nested language model may stand at the top, and go into its ``text_config``."""
    if not overrides:
        return dict(config)
    if not isinstance(config.get("text_config"), dict):
        return _with_rope(config, overrides)
    text = _with_rope(config["text_config"], of_language_model(overrides))
    outer = {key: value for key, value in overrides.items() if key in config and key != "text_config"}
    return _merged(config, outer) | {"text_config": text}


def of_language_model(overrides: Mapping[str, Any]) -> dict[str, Any]:
    nested = overrides.get("text_config")
    if not isinstance(nested, dict):
        return dict(overrides)
    return {key: value for key, value in overrides.items() if key != "text_config"} | nested


def _with_rope(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """RoPE's settings have two names, and one would hide the other. So they go under the name that the file uses."""
    changed = _merged(config, {key: value for key, value in overrides.items() if key not in (_ROPE, _OLDER_ROPE)})
    own = _ROPE if config.get(_ROPE) and not config.get(_OLDER_ROPE) else _OLDER_ROPE
    by_layer_type = own == _ROPE and _FULL in config[_ROPE]
    inner = config[_ROPE][_FULL] if by_layer_type else config.get(own) or {}
    hidden = {key: overrides[key] for key in ("rope_theta", "partial_rotary_factor") if key in overrides.keys() & inner}
    if hidden:  # an older file has them at the top, and in a newer one the inner value wins
        changed = _merged(changed, {own: {_FULL: hidden} if by_layer_type else hidden})
    for key in [key for key in (_ROPE, _OLDER_ROPE) if key in overrides]:
        rope = overrides[key]
        if not isinstance(rope, dict) or any(kind in rope for kind in _LAYER_TYPES):
            changed = _merged(changed, {key: rope})
        else:
            changed = _merged(changed, {own: {_FULL: _typed(rope)} if by_layer_type else _typed(rope)})
    return changed


def _typed(rope: Mapping[str, Any]) -> dict[str, Any]:
    return {"rope_type" if key == "type" else key: value for key, value in rope.items()}


def _merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    if "rope_type" in changes:
        merged.pop("type", None)
    for key, value in changes.items():
        is_nested = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merged(base[key], value) if is_nested else value
    return merged


def type_faults(before: Mapping[str, Any], after: Mapping[str, Any]) -> Iterator[str]:
    """Where a change has put text in the place of a number, or the like."""
    for key, old in before.items():
        new = after.get(key)
        if isinstance(old, dict) and isinstance(new, dict):
            yield from type_faults(old, new)
        elif old is not None and new is not None and _kind(old) != _kind(new):
            yield f"{key} is {new!r}, and the model's own is {old!r}; give a value of that kind"


def _kind(value: Any) -> type:
    return float if type(value) is int else type(value)


def rope_faults(overrides: Mapping[str, Any], in_use: list[Mapping[str, Any]]) -> Iterator[str]:
    """``in_use`` has the parameters of each rotary embedding in the changed model."""
    given = [rope for key, rope in of_language_model(overrides).items() if key in (_ROPE, _OLDER_ROPE) and rope]
    given += [rope[kind] for rope in given for kind in _LAYER_TYPES if rope.get(kind)]
    if not given:
        return
    kinds = sorted({rope["rope_type"] for rope in in_use})
    if unused := [rope["rope_type"] for rope in map(_typed, given) if rope.get("rope_type", kinds[0]) not in kinds]:
        yield f"this model's RoPE is {' and '.join(kinds)}, and cannot be made {unused[0]}; remove that"
        return
    known = [*_OF_ANY_ROPE, *_LAYER_TYPES, *(key for kind in kinds for key in _OF_ROPE_TYPE.get(kind, ()))]
    for key in [key for rope in given for key in rope if key not in known]:
        fix = "set rope_type too" if key in _OF_ROPE_TYPE["yarn"] else suggest(key, set(known))
        yield f"RoPE of the type {' or '.join(kinds)} has no {key}; {fix}"
    for rope in [rope for rope in in_use if rope["rope_type"] in ("linear", "llama3", "yarn")]:
        factor = rope.get("factor")
        if not isinstance(factor, int | float) or factor < 1:
            yield f"RoPE's factor is {factor!r}; set it to the new length over the trained one, such as 4.0"
        elif rope["rope_type"] != "linear" and not isinstance(rope.get(_TRAINED_LENGTH), int):
            yield f"{rope['rope_type']} needs {_TRAINED_LENGTH}; set it to the length that the model was trained at"
