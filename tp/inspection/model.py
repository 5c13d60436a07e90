"""The models against their own files, and the settings against the policy."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tp.config.node import printable
from tp.config.schema import Context, Finding, NotKnownYet
from tp.errors import InputError
from tp.extend.family import Head, ModelShape
from tp.lab.resolve import Resolved
from tp.loop.config import SampledPolicyConfig
from tp.loop.method import MethodConfig
from tp.loop.models import vocabulary_fault
from tp.loop.undeclared import as_method
from tp.models import hub
from tp.models.faults import config_faults, require_weights
from tp.models.headers import tensor_names, weight_files
from tp.models.shapes import is_shipped_exactly, known_shape, read_shape
from tp.models.shards import SCALAR_HEAD
from tp.rewards.config import RewardConfig
from tp.rewards.model import ONLY_IN_TRAINING
from tp.rl.config import RLConfig
from tp.runs.compare import flatten
from tp.trainer.config import PolicyConfig

MODEL_KEY = "policy.model_name"


@dataclass(frozen=True)
class NamedModel:
    name: str
    head: Head
    is_trained: bool
    key: str
    """That of the config which names it, where there is one."""
    overrides: Mapping[str, Any]


def models_of(resolved: Resolved) -> dict[str, NamedModel]:
    """By role, as far as they are known here."""
    models: dict[str, NamedModel] = {}
    if method := as_method(resolved.config):
        with suppress(NotKnownYet):
            policy = method.policy
            models["policy"] = NamedModel(policy.model_name, "vocabulary", True, MODEL_KEY, policy.hf_config_overrides)
            requirements = method.requirements()
            models["policy"] = replace(models["policy"], head=requirements.head)
            for role, model in requirements.models.items():
                key = _key_of(model.name, resolved)
                is_trained = model.learning_rate is not None
                models[role] = NamedModel(model.name, model.head, is_trained, key, policy.overrides_for(model.name))
    return models


def _key_of(name: str, resolved: Resolved) -> str:
    keys = [key for key, value in flatten(resolved.stored).items() if value == name and key.endswith("model_name")]
    keys += [
        f"{key}.options.model_name"
        for key, section in resolved.sections.items()
        if isinstance(section, RewardConfig) and section.is_model and section.model_name == name
    ]
    return next((key for key in keys if key != MODEL_KEY), MODEL_KEY if keys else "")


def unchecked_models(resolved: Resolved) -> list[str]:
    """A line for each model of which nothing is known here."""
    names = dict.fromkeys(model.name for model in models_of(resolved).values())
    advice = "`tp submit` downloads and checks it"
    return [
        printable(f"note: {name} is unchecked, since its config.json is not here; {advice}")
        for name in names
        if not known_shape(name, resolved.context)
    ]


def config_findings(resolved: Resolved) -> Iterator[Finding]:
    """These take only each model's config.json, and the tokenizers that are at hand."""
    if _has_wrong_overrides(resolved):  # the policy's own check has said so, and nothing here would be meaningful
        return
    for (name, key), model in {(model.name, model.key): model for model in models_of(resolved).values()}.items():
        try:
            folder = hub.cached_folder(name, resolved.context)
            faults = list(config_faults(folder, model.overrides)) if folder else []
        except InputError as error:
            yield Finding(key, str(error))
            return
        yield from (Finding(key, finding.message, finding.warning) for finding in faults)
    if method := as_method(resolved.config):
        with suppress(NotKnownYet):
            if shape := method.policy.known_shape(resolved.context):
                yield from _against_shape(method.policy, shape, resolved)
        with suppress(NotKnownYet):
            yield from _vocabulary_findings(method, resolved)
    for key, section in resolved.sections.items():
        with suppress(NotKnownYet):
            if isinstance(section, RewardConfig) and section.is_model and not isinstance(resolved.config, RLConfig):
                yield Finding(f"{key}.name", f"{ONLY_IN_TRAINING}; choose another reward")


def _has_wrong_overrides(resolved: Resolved) -> bool:
    method = as_method(resolved.config)
    with suppress(NotKnownYet, InputError):
        return bool(method and method.policy.override_findings(resolved.context))
    return False


def _vocabulary_findings(method: MethodConfig, resolved: Resolved) -> Iterator[Finding]:
    ours = hub.cached_folder(method.policy.tokenizer.name or method.policy.model_name, resolved.context)
    for role, name in method.requirements().readers_of_policy_ids().items():
        theirs = hub.cached_folder(name, resolved.context)
        if ours and theirs and (fault := vocabulary_fault(role, ours, theirs)):
            yield Finding(_key_of(name, resolved), fault)


def _against_shape(policy: PolicyConfig, shape: ModelShape, resolved: Resolved) -> Iterator[Finding]:
    name, length = policy.model_name, policy.max_total_sequence_length
    samples = isinstance(policy, SampledPolicyConfig)
    longest = shape.longest_sequence(in_vllm=samples)
    if length > longest:
        is_certain = bool(hub.cached_folder(name, resolved.context)) or is_shipped_exactly(name)
        # vLLM would refuse to start. The trainer goes on, and its rows may all be shorter.
        refused = samples and is_certain and "VLLM_ALLOW_LONG_MAX_MODEL_LEN" not in resolved.env
        fix = "lower it, or set YaRN's rope_parameters and max_position_embeddings in policy.hf_config_overrides"
        message = f"is {length}, and {name} has {longest} positions; {fix}"
        yield Finding("policy.max_total_sequence_length", message, warning=not refused)
    if isinstance(policy, SampledPolicyConfig):
        for token in [token for token in policy.generation.stop_token_ids or () if token >= shape.vocab]:
            message = f"{token} is no token of {name}, which has {shape.vocab}; take the id from its own tokenizer"
            yield Finding("policy.generation.stop_token_ids", message)


def weight_findings(model: NamedModel, context: Context) -> list[Finding] | None:
    """None where the weights are not at hand."""
    name = model.name
    folder = hub.cached_folder(name, context)
    if folder is None or not (_has_weights(folder) if hub.local_folder(name, context) else _is_downloaded(folder)):
        return None
    try:
        require_weights(folder, read_shape(folder, model.overrides).with_head(model.head))
    except InputError as error:
        return [Finding(model.key, str(error))]
    if model.head == "scalar" and not model.is_trained and SCALAR_HEAD not in tensor_names(folder):
        return [Finding(model.key, f"{name} has no {SCALAR_HEAD}, so it gives no scores; train one with tp/rm")]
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
