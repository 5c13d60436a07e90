"""The groups that a checkpoint holds: their prompts' places in the run, and all that has been sampled for them.

Each rank writes one safetensors file. Its tensors ``ids``, ``logprobs`` and ``versions`` hold all responses, one after
the other, and ``index`` is JSON that says whose they are. Under router replay each response also has a tensor of
routes, which the index names.
"""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file, save

from tp.device import world
from tp.errors import InputError
from tp.inference.request import Progress, Response, floats, integers
from tp.runs.checkpoints import ROLLOUTS
from tp.runs.files import naming

FORMAT = 1


@dataclass(frozen=True)
class SavedGroup:
    number: int
    """Its row's place in the run, or its game's place in the round."""
    batch: int
    """Which of the data loader's batches had that row. The samples' seeds derive from it."""
    progress: dict[int, Progress]
    """By episode."""


def new_folder(checkpoint: Path) -> str:
    """A checkpoint that is there already gets new files beside those that it has, which someone may be reading."""
    names = (f"{ROLLOUTS}{number}" for number in count(1))
    return world.from_first(next(name for name in names if not (checkpoint / name).exists()), world.size())


def write_shares(checkpoint: Path, folder: str, groups: Sequence[SavedGroup]) -> list[str]:
    """Every rank gives its groups. Returns all ranks' files, relative to the checkpoint."""
    file = f"{folder}/rank-{world.rank()}.safetensors" if groups else None
    failure = None
    try:
        if file:
            (checkpoint / folder).mkdir(exist_ok=True)
            write(checkpoint / file, groups)
    except OSError as error:
        failure = error
    files, failures = zip(*world.gather((file, failure)), strict=True)
    if failure := next(filter(None, failures), None):
        raise failure
    return [*filter(None, files)]


def read_share(checkpoint: Path, files: Sequence[str]) -> list[SavedGroup]:
    """Each group comes to one rank, however many ranks wrote them."""
    return [group for file in files[world.rank() :: world.size()] for group in read(checkpoint / file)]


def write(file: Path, groups: Sequence[SavedGroup]) -> None:
    ids, logprobs, versions = integers(), floats(), integers()
    routes: dict[str, Any] = {}
    index = []
    for group in groups:
        responses: list[dict[str, Any]] = []
        for episode, progress in group.progress.items():
            for digest, response in progress.items():
                ids.extend(response.ids)
                logprobs.extend(response.logprobs)
                versions.extend(response.versions)
                ending = {"text": response.text, "truncated": response.truncated, "paused": response.paused}
                responses.append({"episode": episode, "request": digest, "tokens": len(response.ids), **ending})
                if response.routes is not None:
                    name = responses[-1]["routes"] = f"routes.{len(routes)}"
                    routes[name] = response.routes
        index.append({"number": group.number, "batch": group.batch, "responses": responses})
    text = json.dumps({"format": FORMAT, "groups": index}).encode()
    tensors: dict[str, Any] = {"ids": ids, "logprobs": logprobs, "versions": versions, "index": bytearray(text)}
    with naming(file), file.open("wb") as out:
        out.write(save({name: np.asarray(values) for name, values in (tensors | routes).items()}))
        out.flush()
        os.fsync(out.fileno())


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
                routes=tensors[saved["routes"]] if "routes" in saved else None,
            )
        groups.append(SavedGroup(group["number"], group["batch"], progress))
    return groups
