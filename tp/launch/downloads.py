"""Downloads what a job will read, on the login node, since compute nodes may be offline."""

from collections.abc import Sequence
from contextlib import suppress

from tp.config.schema import NotKnownYet
from tp.data.config import DataConfig
from tp.inspection.model import models_of
from tp.lab.resolve import Resolved
from tp.loop.models import require_one_vocabulary
from tp.loop.undeclared import as_method
from tp.models import hub
from tp.models.shapes import known_shape
from tp.runs.compare import flatten


def fetch_model_configs(resolved: Resolved, *, exact: bool = True) -> bool:
    """Downloads each model's config.json, and says whether it had to. Without ``exact`` a shipped shape will do."""
    find = hub.cached_folder if exact else known_shape
    absent = [name for name in _model_names(resolved).values() if not find(name, resolved.context)]
    for name in absent:
        hub.fetch_config(name, resolved.context)
    return bool(absent)


def fetch_data(resolved: Resolved) -> None:
    for section in resolved.sections.values():
        if isinstance(section, DataConfig):
            section.fetch(resolved.context)


def fetch_all_but_weights(variants: Sequence[Resolved]) -> None:
    for resolved in _distinct(variants):
        method = as_method(resolved.config)
        with suppress(NotKnownYet):
            policy = method.policy if method else None
            resolved.fetch(without=policy)
            if method and policy:
                hub.fetch_tokenizer(policy.tokenizer.name or policy.model_name, resolved.context)
                require_one_vocabulary(policy, method.requirements(), resolved.context)


def fetch_all(variants: Sequence[Resolved]) -> None:
    for resolved in _distinct(variants):
        resolved.fetch()
        for role, name in _model_names(resolved).items():
            if role != "policy":
                hub.fetch_model(name, resolved.context)


def _distinct(variants: Sequence[Resolved]) -> list[Resolved]:
    """A number names nothing to download, so variants that differ only in numbers fetch once."""

    def without_numbers(resolved: Resolved) -> str:
        return str([(key, value) for key, value in flatten(resolved.stored).items() if type(value) not in (int, float)])

    return list({without_numbers(resolved): resolved for resolved in variants}.values())


def _model_names(resolved: Resolved) -> dict[str, str]:
    """By role, as far as they are known here."""
    return {role: model.name for role, model in models_of(resolved).items()}
