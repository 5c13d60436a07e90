"""For a method whose own key names stand for some keys of a shared section."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any, TypeVar, cast

from pydantic import create_model

from tp.config.schema import NotKnownYet, Section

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
    whole: Any = schema.model_construct()
    for name, field in schema.model_fields.items():
        has, inner = given is not None and name in type(given).model_fields, _below(name, values)
        if has or inner or name in values:
            vars(whole).pop(name, None)
            with suppress(NotKnownYet):
                value = values[name]() if name in values else getattr(given, name) if has else None
                vars(whole)[name] = completed(field.annotation, value, inner) if inner else value  # type: ignore[arg-type]
    return cast(_S, whole)


def _below(name: str, keys: Mapping[str, Any]) -> dict[str, Any]:
    return {key.removeprefix(f"{name}."): value for key, value in keys.items() if key.startswith(f"{name}.")}
