"""A component's own settings, which a config gives under ``options``."""

from collections.abc import Iterator
from functools import cache
from pkgutil import resolve_name
from typing import Any

from pydantic import create_model

from tp.config.node import Node, Place, dotted
from tp.config.problems import explain
from tp.config.schema import Context, Finding, Section
from tp.extend.registry import components


def check_options(schema: type[Section], given: dict[str, Any], context: Context) -> Iterator[Finding]:
    options, problems = explain(schema, given, Node.of(given, Place("options")))
    for problem in problems:
        yield Finding(dotted(("options", *problem.key)), problem.message.removeprefix(dotted(problem.key)).lstrip(": "))
    for finding in options.check(context) if options else ():
        yield Finding(f"options.{finding.key}", finding.message, finding.warning)


@cache
def with_options(section: type[Section], kind: str, name: str) -> type[Section]:
    """Lets the resolver type a registered component's options, so that ``pattern: 010`` stays text."""
    try:
        schema = resolve_name(components(kind)[name].options)
    except Exception:  # it has no schema, or the section's check will say what is wrong
        return section
    return create_model(section.__name__, __base__=section, options=(schema, section.model_fields["options"]))
