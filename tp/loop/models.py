"""Finds the files of a method's models, and checks that they read the policy's tokens."""

import json
import re
from functools import lru_cache
from pathlib import Path

from tp.config.schema import Context
from tp.errors import InputError
from tp.extend.family import ModelShape
from tp.loop.method import Requirements
from tp.models import hub
from tp.models.shapes import read_shape
from tp.runs.job import Job
from tp.trainer.config import PolicyConfig

_PLACEHOLDER = re.compile("reserved|unused")


def model_folders(job: Job, policy: PolicyConfig, requirements: Requirements) -> dict[str, Path]:
    """By role."""
    names = requirements.model_names(policy)
    folders = {role: job.stand_ins.get(role) or hub.fetch_model(name, job.context) for role, name in names.items()}
    require_one_vocabulary(policy, requirements, job.context)
    return folders


def model_shapes(folders: dict[str, Path], policy: PolicyConfig, requirements: Requirements) -> dict[str, ModelShape]:
    """By role."""
    names = requirements.model_names(policy)
    return {role: read_shape(folders[role], policy.overrides_for(name)) for role, name in names.items()}


def require_one_vocabulary(policy: PolicyConfig, requirements: Requirements, context: Context) -> None:
    """It downloads the tokenizers, and no weights."""
    for role, name in requirements.readers_of_policy_ids().items():
        ours = hub.fetch_tokenizer(policy.tokenizer.name or policy.model_name, context)
        if fault := vocabulary_fault(role, ours, hub.fetch_tokenizer(name, context)):
            raise InputError(fault)


def vocabulary_fault(role: str, policy: Path, other: Path) -> str | None:
    """Takes two tokenizers' folders. A model whose folder has no tokenizer.json is taken to read the policy's ids."""
    files = policy / "tokenizer.json", other / "tokenizer.json"
    if not all(file.exists() for file in files) or (difference := _difference(*map(Path.read_bytes, files))) is None:
        return None
    return (
        f"the {role} has another tokenizer than the policy ({difference}), so it would misread the policy's tokens; "
        "choose a model of the same series"
    )


@lru_cache(4)  # a sweep asks for each of its variants
def _difference(ours: bytes, theirs: bytes) -> str | None:
    """Either may have added tokens that the other lacks, as Qwen3 has beside Qwen2.5."""
    if ours == theirs:
        return None
    (our_words, our_added), (their_words, their_added) = _tokens(ours), _tokens(theirs)
    if our_words != their_words:
        sizes = f"{len(their_words):,} tokens against {len(our_words):,}"
        return sizes if len(our_words) != len(their_words) else "its ids stand for other tokens"
    for number, token in our_added.items():
        if their_added.get(number, token) != token:
            return f"the id {number} is {their_added[number]} in it, and {token} in the policy's"
    return None


def _tokens(file: bytes) -> tuple[dict[str, int] | list[object], dict[int, str]]:
    try:
        tokenizer = json.loads(file)
        added = {token["id"]: token["content"] for token in tokenizer.get("added_tokens") or ()}
        return tokenizer["model"]["vocab"], {i: token for i, token in added.items() if not _PLACEHOLDER.search(token)}
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InputError("a model's tokenizer.json is damaged; copy or download it again") from None
