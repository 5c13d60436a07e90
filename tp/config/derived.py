"""For a method whose own key names stand for some keys of a shared section."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, TypeVar, cast

from pydantic import create_model

from tp.config.incomplete import set_if_known
from tp.config.schema import Section

_S = TypeVar("_S", bound=Section)


def omitting(schema: type[Section], keys: Collection[str]) -> Any:
    """A schema with all but these dotted keys, and with no checks."""
    fields: dict[str, Any] = {}
    for name, field in schema.model_fields.items():
        if inner := _below(name, dict.fromkeys(keys)):
            section = omitting(field.annotation, inner)  # type: ignore[arg-type]
            fields |= {name: (section, section())} if section.model_fields else {}
        elif name not in keys:
            fields[name] = (field.annotation, field)
    return create_model(schema.__name__, __base__=Section, **fields)


def completed(schema: type[_S], given: Section | None, values: Mapping[str, Callable[[], Any]]) -> _S:
    """The whole section again, from what `omitting` left of it. A value that is not known yet stays so."""
    whole = schema.model_construct()
    given_keys = type(given).model_fields if given is not None else {}

    def value_of(name: str) -> Any:
        if name in values:
            return values[name]()
        own = getattr(given, name) if name in given_keys else None
        if inner := _below(name, values):
            return completed(cast(type[Section], schema.model_fields[name].annotation), own, inner)
        return own

    for name in schema.model_fields:
        if name in values or name in given_keys or _below(name, values):
            set_if_known(whole, name, partial(value_of, name))
    return cast(_S, whole)


def _below(name: str, keys: Mapping[str, Any]) -> dict[str, Any]:
    return {key.removeprefix(f"{name}."): value for key, value in keys.items() if key.startswith(f"{name}.")}
