"""A logger, which copies a run's metrics to a tracking tool, and the config section that switches loggers on."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar

from pydantic import create_model

from tp.config.schema import Context, Finding, Section, setting
from tp.errors import InputError
from tp.extend import registry


@dataclass(frozen=True, kw_only=True)
class LoggedRun:
    """The same after a requeue, but for a config that `tp job resume` has changed."""

    name: str
    """The run's id."""
    key: str
    """Sixteen hex digits that no other run has, in any lab."""
    dir: Path
    project: str
    experiment: str
    sweep: str | None
    config: Mapping[str, Any]
    """With references such as ``${oc.env:X}`` as they were typed."""


@dataclass(frozen=True, kw_only=True)
class Logger:
    """It runs in a process of its own beside the job, so it may block, fail or crash."""

    name: str
    """``logger.NAME_enabled`` switches it on, and ``logger.NAME`` holds its options."""
    writer: str
    """The import path of a class that takes a `LoggedRun`, and each option as a keyword argument. Its methods are
    ``log(step, metrics)``; ``rewind(step)``, when the steps after this one are about to be taken again; and
    ``close(outcome)``, with ``completed``, ``failed``, ``stopped``, ``pruned``, ``requeued`` or ``terminated``."""
    summary: str = ""
    """Where the metrics go, as in "Send the metrics to ..."."""
    options: str | None = None
    """The `Section` that declares its options. Importing it must not import torch."""
    requires: str | None = None
    """A package that it imports, so that validation can warn where that is missing."""


class LoggerSection(Section):
    loggers: ClassVar[tuple[Logger, ...]] = ()

    def is_enabled(self, name: str) -> bool:
        key = f"{name}_enabled"
        return key in type(self).model_fields and bool(getattr(self, key))

    def check(self, context: Context) -> Iterable[Finding]:
        for logger in self.loggers:
            if not self.is_enabled(logger.name):
                continue
            key = f"{logger.name}_enabled"
            try:
                _options(logger)
            except InputError as error:
                yield Finding(key, str(error))
            if logger.requires and not find_spec(logger.requires):
                fix = f"run `pip install {logger.requires}`, unless the profile's python has it"
                yield Finding(key, f"{logger.requires} is not installed, so nothing will be sent; {fix}", warning=True)

    def miniature(self) -> dict[str, Any]:
        return {f"{logger.name}_enabled": False for logger in self.loggers}


def logger_section() -> type[LoggerSection]:
    """Two keys for each installed logger, named as in NeMo-RL."""
    return _section(tuple(registry.components("loggers").values()))


@cache
def _section(loggers: tuple[Logger, ...]) -> type[LoggerSection]:
    fields: dict[str, Any] = {}
    for logger in loggers:
        meaning = f"Also send the metrics to {logger.summary or logger.name}."
        fields[f"{logger.name}_enabled"] = (bool, setting(False, meaning))
        try:
            if options := _options(logger):
                fields[logger.name] = (options, options())
        except InputError:  # only an experiment that switches it on hears of that
            fields[logger.name] = (dict[str, Any], setting({}, "Its options, whose schema cannot be loaded."))
    section = create_model("LoggerSection", __base__=LoggerSection, **fields)
    section.loggers = loggers
    return section


def _options(logger: Logger) -> type[Section] | None:
    if not logger.options:
        return None
    options = registry.load("loggers", logger.name, logger.options)
    sound = isinstance(options, type) and issubclass(options, Section)
    if not sound or any(field.is_required() for field in options.model_fields.values()):
        raise InputError(f"{logger.options} must be a tp.Section whose keys all have defaults; fix its plugin")
    return options
