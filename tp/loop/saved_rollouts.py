"""The groups that a checkpoint holds: their prompts' places in the run, and all that has been sampled for them.

Each rank writes one safetensors file. Its tensors ``ids``, ``logprobs`` and ``versions`` hold all responses, one after
the other, and ``index`` is JSON that says whose they are.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file, save

from tp.errors import InputError
from tp.inference.request import Progress, Response, floats, integers
from tp.runs.files import naming

FORMAT = 1


@dataclass(frozen=True)
class SavedGroup:
    number: int
    """Its row's place in the run."""
    batch: int
    """Which of the data loader's batches had that row. The samples' seeds derive from it."""
    progress: dict[int, Progress]
    """By episode."""


def write(file: Path, groups: Sequence[SavedGroup]) -> None:
    ids, logprobs, versions = integers(), floats(), integers()
    index = []
    for group in groups:
        responses = []
        for episode, progress in group.progress.items():
            for digest, response in progress.items():
                ids.extend(response.ids)
                logprobs.extend(response.logprobs)
                versions.extend(response.versions)
                ending = {"text": response.text, "truncated": response.truncated, "paused": response.paused}
                responses.append({"episode": episode, "request": digest, "tokens": len(response.ids), **ending})
        index.append({"number": group.number, "batch": group.batch, "responses": responses})
    text = json.dumps({"format": FORMAT, "groups": index}).encode()
    tensors: dict[str, Any] = {"ids": ids, "logprobs": logprobs, "versions": versions, "index": bytearray(text)}
    with naming(file):
        file.write_bytes(save({name: np.asarray(values) for name, values in tensors.items()}))


def read(file: Path) -> list[SavedGroup]:
    tensors = load_file(file)
    index = json.loads(tensors["index"].tobytes())
    if index["format"] > FORMAT:
        raise InputError(f"{file} was written by a newer tp; upgrade tp to read it")
    groups = []
    at = 0
    for group in index["groups"]:
        progress: dict[int, Progress] = {}
        for saved in group["responses"]:
            own = slice(at, at + saved["tokens"])
            at = own.stop
            progress.setdefault(saved["episode"], {})[saved["request"]] = Response(
                integers(tensors["ids"][own].tolist()),
                floats(tensors["logprobs"][own].tolist()),
                saved["text"],
                saved["truncated"],
                integers(tensors["versions"][own].tolist()),
                saved["paused"],
            )
        groups.append(SavedGroup(group["number"], group["batch"], progress))
    return groups
