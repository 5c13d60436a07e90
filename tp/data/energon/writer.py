"""Rows ▶ tar shards that `generic_conversation` reads, prepared by Energon."""

import json
import math
import os
import shutil
import tarfile
import uuid
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack, redirect_stdout
from hashlib import sha256
from importlib.util import find_spec
from io import BytesIO, StringIO
from pathlib import Path

from tp.data.energon.config import INSTALL
from tp.data.energon.cooker import media_parts
from tp.data.energon.folder import META
from tp.data.example import Example
from tp.data.kinds import prompt_key
from tp.errors import InputError

SHARD_SAMPLES = 10_000
SHARD_BYTES = 256 << 20
_CRUDE = "__module__: megatron.energon\n__class__: CrudeWebdataset\nsubflavors: {}\n"


def write_shards(examples: Iterable[Example], folder: Path, holdout: float = 0) -> Counter[str]:
    """Returns the samples of each split, and the images. The folder appears when it is whole."""
    if not (find_spec("megatron") and find_spec("megatron.energon")):
        raise InputError(INSTALL)
    folder = Path(os.path.realpath(folder))
    draft = folder.parent / f".{folder.name}.{os.getpid()}"
    try:
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise InputError(f"{folder} exists already; name a new folder")
        draft.mkdir(parents=True)
        counts, stamp = _write(examples, draft, holdout)
        if not counts["train"]:
            raise InputError("--holdout leaves no prompt to train on; lower it, or leave it out")
        _prepare(draft, [split for split in ("train", "val") if counts[split]], stamp)
        draft.rename(folder)
    except OSError as error:
        raise InputError(f"cannot write {folder} ({error.strerror}); choose another place") from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return counts


def _write(examples: Iterable[Example], folder: Path, holdout: float) -> tuple[Counter[str], uuid.UUID]:
    counts: Counter[str] = Counter()
    splits: dict[bytes, str] = {}
    digest = sha256()
    with ExitStack() as stack:
        shards = {split: _Shards(folder, split) for split in ("train", "val")}
        for one in shards.values():
            stack.callback(one.close)
        for number, example in enumerate(examples):
            files = _files(example)
            is_due = counts["val"] < math.ceil(round(holdout * (number + 1), 6))
            split = "val" if is_due else "train"
            if holdout:  # the rows of one prompt, with the same images, stay together
                images = [sha256(content).digest() for name, content in files.items() if name != "json"]
                split = splits.setdefault(b"".join([prompt_key(example), *images]), split)
            shards[split].add(f"{number:09}", files)
            counts.update({split: 1, "images": len(files) - 1})
            digest.update(b"".join([split.encode(), *files.values()]))
    return counts, uuid.UUID(bytes=digest.digest()[:16])


def _files(example: Example) -> dict[str, bytes]:
    from PIL import Image

    images = {}
    for index, part in enumerate(media_parts(example.messages)):
        content, part["media_index"] = part.pop("bytes"), index
        images[f"{index}.{str(Image.open(BytesIO(content)).format).lower()}"] = content
    row = {"messages": example.messages, "media": [{"type": "image", "member": name} for name in images]}
    return {
        "json": json.dumps(row | ({"tools": example.tools} if example.tools else {}), default=str).encode()
    } | images


class _Shards:
    def __init__(self, folder: Path, split: str) -> None:
        self._folder, self._split = folder, split
        self._tar: tarfile.TarFile | None = None
        self._shards = self._samples = 0

    def add(self, key: str, files: dict[str, bytes]) -> None:
        if self._tar is None or self._samples >= SHARD_SAMPLES or self._tar.offset >= SHARD_BYTES:
            self.close()
            self._tar = tarfile.TarFile(self._folder / f"{self._split}-{self._shards:06}.tar", "w")
            self._shards += 1
            self._samples = 0
        for extension, content in files.items():
            member = tarfile.TarInfo(f"{key}.{extension}")
            member.size = len(content)
            self._tar.addfile(member, BytesIO(content))
        self._samples += 1

    def close(self) -> None:
        if self._tar:
            self._tar.close()


def _prepare(folder: Path, splits: list[str], stamp: uuid.UUID) -> None:
    from megatron.energon import BaseWebdatasetFactory

    names = sorted(file.name for file in folder.iterdir())
    with redirect_stdout(StringIO()):
        BaseWebdatasetFactory.prepare_dataset(
            folder,
            names,
            split_parts_patterns=[(split, f"{split}-") for split in splits],
            workers=min(len(names), len(os.sched_getaffinity(0)), 8),
        )
    (folder / META / "dataset.yaml").write_text(_CRUDE)
    # Energon's is random. With this one, a run can be resumed on shards that were made again from the same rows.
    (folder / META / "index.uuid").write_text(str(stamp))
