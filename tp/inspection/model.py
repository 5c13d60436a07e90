"""The models against their own files, and the settings against the policy."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from tp.config.node import printable
from tp.config.schema import Context, Finding, NotKnownYet
from tp.errors import InputError
from tp.extend.family import Head, ModelShape
from tp.lab.resolve import Resolved
from tp.loop.config import SampledPolicyConfig
from tp.loop.undeclared import as_method
from tp.models import hub
from tp.models.faults import config_faults, require_weights
from tp.models.headers import weight_files
from tp.models.shapes import is_shipped_exactly, known_shape, read_shape
from tp.trainer.config import PolicyConfig

MODEL_KEY = "policy.model_name"


def models_of(resolved: Resolved) -> dict[str, tuple[str, Head]]:
    """Each role's name and head, as far as they are known here."""
    models: dict[str, tuple[str, Head]] = {}
    if method := as_method(resolved.config):
        with suppress(NotKnownYet):
            models["policy"] = method.policy.model_name, "vocabulary"
            models |= {role: (model.name, model.head) for role, model in method.requirements().models.items()}
    return models


def unchecked_models(resolved: Resolved) -> list[str]:
    """A line for each model of which nothing is known here."""
    names = dict.fromkeys(name for name, _ in models_of(resolved).values() if not known_shape(name, resolved.context))
    advice = "`tp submit` downloads and checks it"
    return [printable(f"note: {name} is unchecked, since its config.json is not here; {advice}") for name in names]


def config_findings(resolved: Resolved) -> Iterator[Finding]:
    """These take only each model's config.json."""
    for role, (name, _) in models_of(resolved).items():
        if folder := hub.cached_folder(name, resolved.context):
            for finding in config_faults(folder):
                yield Finding(MODEL_KEY if role == "policy" else "", finding.message, finding.warning)
    if method := as_method(resolved.config):
        with suppress(NotKnownYet):
            if shape := known_shape(method.policy.model_name, resolved.context):
                yield from _against_shape(method.policy, shape, resolved)


def _against_shape(policy: PolicyConfig, shape: ModelShape, resolved: Resolved) -> Iterator[Finding]:
    name, length = policy.model_name, policy.max_total_sequence_length
    samples = isinstance(policy, SampledPolicyConfig)
    longest = shape.longest_sequence(in_vllm=samples)
    if length > longest:
        is_certain = bool(hub.cached_folder(name, resolved.context)) or is_shipped_exactly(name)
        # vLLM would refuse to start. The trainer goes on, and its rows may all be shorter.
        refused = samples and is_certain and "VLLM_ALLOW_LONG_MAX_MODEL_LEN" not in resolved.env
        fix = "lower it, or set YaRN's rope parameters and max_position_embeddings in a copy of config.json"
        message = f"is {length}, and {name} has {longest} positions; {fix}"
        yield Finding("policy.max_total_sequence_length", message, warning=not refused)
    if isinstance(policy, SampledPolicyConfig):
        for token in [token for token in policy.generation.stop_token_ids or () if token >= shape.vocab]:
            message = f"{token} is no token of {name}, which has {shape.vocab}; take the id from its own tokenizer"
            yield Finding("policy.generation.stop_token_ids", message)


def weight_findings(name: str, head: Head, context: Context, key: str) -> list[Finding] | None:
    """None where the weights are not at hand."""
    folder = hub.cached_folder(name, context)
    if folder is None or not (_has_weights(folder) if hub.local_folder(name, context) else _is_downloaded(folder)):
        return None
    try:
        require_weights(folder, read_shape(folder).with_head(head))
    except InputError as error:
        return [Finding(key, str(error))]
    return []


def missing_tokenizer(policy: PolicyConfig, context: Context) -> Iterator[Finding]:
    """transformers would make up an empty one."""
    name = policy.tokenizer.name or policy.model_name
    folder = hub.local_folder(name, context)
    vocabularies = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")
    if folder and _has_weights(folder) and not any((folder / file).exists() for file in vocabularies):
        yield Finding("policy.tokenizer", f"{folder} has no tokenizer.json; save the tokenizer there, or set its name")


def _has_weights(folder: Path) -> bool:
    """A folder with config.json alone serves for planning, and for a dry run."""
    return any(file.name != "config.json" for file in folder.iterdir())


def _is_downloaded(folder: Path) -> bool:
    with suppress(InputError):
        return all(file.exists() for file in weight_files(folder))
    return False
