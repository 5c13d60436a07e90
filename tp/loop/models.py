"""Finds the files of a method's models on the node."""

import json
from collections.abc import Mapping
from pathlib import Path

from tp.errors import InputError
from tp.loop.method import Requirements
from tp.models import hub
from tp.runs.job import Job
from tp.trainer.config import PolicyConfig


def model_folders(job: Job, policy: PolicyConfig, requirements: Requirements) -> dict[str, Path]:
    """By role."""
    names = requirements.model_names(policy)
    folders = {role: job.stand_ins.get(role) or hub.fetch_model(name, job.context) for role, name in names.items()}
    if requirements.models:
        require_one_vocabulary(folders)
    return folders


def require_one_vocabulary(folders: Mapping[str, Path]) -> None:
    """All models get the policy's token ids. One whose folder has no tokenizer.json is taken to read them."""
    files = {role: folder / "tokenizer.json" for role, folder in folders.items()}
    vocabularies = {
        role: json.loads(file.read_bytes())["model"]["vocab"] for role, file in files.items() if file.exists()
    }
    for role, vocabulary in vocabularies.items():
        if vocabulary != vocabularies.get("policy", vocabulary):
            raise InputError(
                f"the {role} has another tokenizer than the policy, so it would misread the policy's tokens; "
                "choose a model of the same series"
            )
