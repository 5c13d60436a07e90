"""A component's own settings, which a config gives under ``options``."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import create_model, model_validator

from tp.config.node import Node, Place, dotted
from tp.config.problems import explain
from tp.config.schema import Context, Finding, Section
from tp.errors import InputError
from tp.extend.loading import load
from tp.extend.registry import components, contested


class NamedConfig(Section):
    """A component's name and options. The name alone will do for the whole mapping."""

    kind: ClassVar[str]
    if TYPE_CHECKING:  # a subclass declares them, in its own words
        name: str
        options: dict[str, Any]

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value

    @classmethod
    def variant(cls, given: Mapping[str, str]) -> type[Section]:
        return with_options(cls, cls.kind, given.get("name", str(cls.model_fields["name"].default)))


class ComponentConfig(NamedConfig):
    """Names a component in one of the ways of `tp.extend.naming`."""

    def find(self, context: Context) -> tuple[Any, type[Section]]:
        """The component and the schema of its options."""
        raise NotImplementedError

    def load(self, context: Context) -> tuple[Any, dict[str, Any]]:
        """The component, and the keyword arguments of its code."""
        for finding in self.check(context):
            if not finding.warning:
                raise InputError(f"{self.kind.removesuffix('s')} {self.name}: {finding.key}: {finding.message}")
        component, schema = self.find(context)
        options = schema.model_validate(self.options)
        if self.name in components(self.kind):
            return component, options._arguments(context)
        return component, options.model_dump(exclude_unset=True)  # the code applies its own defaults

    def check(self, context: Context) -> Iterable[Finding]:
        try:
            _, schema = self.find(context)
        except InputError as error:
            yield Finding("name", str(error))
            return
        yield from (Finding("name", line, warning=True) for line in contested(self.kind, self.name))
        yield from check_options(schema, self.options, context)

    def require_runnable(self, context: Context) -> None:
        """On the machine that is about to run it."""
        self.find(context)[1].model_validate(self.options)._require_runnable()

    def fetch(self, context: Context) -> None:
        self.find(context)[1].model_validate(self.options).fetch(context)


def check_options(schema: type[Section], given: dict[str, Any], context: Context) -> Iterator[Finding]:
    options, problems = explain(schema, given, Node.of(given, Place("options")))
    for problem in problems:
        yield Finding(dotted(("options", *problem.key)), problem.message.removeprefix(dotted(problem.key)).lstrip(": "))
    if options is None:
        return
    for finding in options.check(context):
        yield Finding(f"options.{finding.key}", finding.message, finding.warning)


@cache
def with_options(section: type[Section], kind: str, name: str) -> type[Section]:
    """Lets the resolver type a registered component's options, so that ``pattern: 010`` stays text."""
    try:
        schema = load(components(kind)[name].options)
    except Exception:  # it has no schema, or the section's check will say what is wrong
        return section
    return create_model(section.__name__, __base__=section, options=(schema, section.model_fields["options"]))
