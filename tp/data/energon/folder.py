"""What the login node checks of a prepared data set, without Energon: its records, its shards and its first samples."""

import json
import tarfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import yaml

from tp.config.schema import Context, Finding
from tp.data.energon.cooker import load_cooker
from tp.data.energon.loader_config import EnergonLoaderConfig, EnergonSourceConfig
from tp.data.rows import BadRow
from tp.errors import InputError, suggest

META = ".nv-meta"
WEIGHTED = "blends by weight, so it has no end of a pass; set data.train.virtual_epoch_length"
_FIRST_SAMPLES, _DEPTH = 8, 16


@dataclass(frozen=True)
class _Part:
    """One split of a folder or of a metadataset, with what the metadatasets above it say."""

    path: Path
    split: str
    subflavors: Mapping[str, Any]
    weighted: bool = False
    dataset_config: str = "dataset.yaml"
    split_config: str = "split.yaml"


def locate(source: EnergonSourceConfig, context: Context) -> Path:
    """Shards are read where they lie, never from a run's snapshot."""
    live = Context(context.elsewhere[0], context.elsewhere[1]) if context.elsewhere else context
    return live.locate(source.path).absolute()


def check_source(
    key: str, source: EnergonSourceConfig, loader: EnergonLoaderConfig, context: Context, *, skip_bad_rows: bool
) -> Iterator[Finding]:
    try:
        if "://" in source.path:
            raise InputError("tp reads shards from a file system; copy or mount them, and give that path")
        for part in _folders(_Part(locate(source, context), source.split, {}), _DEPTH):
            if part.weighted and key == "train" and not source.virtual_epoch_length:
                raise InputError(f"{source.path} {WEIGHTED}")
            for problem in _first_problems(part, loader):
                yield Finding(f"{key}.path", problem, warning=skip_bad_rows)
    except InputError as error:
        yield Finding(f"{key}.path", str(error))
    except (KeyError, TypeError, AttributeError) as error:
        yield Finding(f"{key}.path", f"the records of {source.path} are not as Energon writes them ({error!r})")


def _folders(part: _Part, depth: int) -> Iterator[_Part]:
    path = part.path
    if not path.exists():
        raise InputError(f"there is no {path}; check the path")
    if (path / META).is_dir():
        yield part
    elif path.suffix != ".yaml":
        raise InputError(f"{path} is not a prepared data set; make one with `tp data FILE --to-energon DIR`")
    elif not depth:
        raise InputError(f"{path} includes itself; remove that entry")
    else:
        yield from _entries(_split(_read(path)["splits"], part), part, depth - 1)


def _entries(entry: Mapping[str, Any], above: _Part, depth: int) -> Iterator[_Part]:
    """Subflavors further out win, as in Energon. A join is left for the job to check."""
    part = replace(above, subflavors={**(entry.get("subflavors") or {}), **above.subflavors})
    for kind in ("blend", "datasets", "blend_epochized"):
        for inner in entry.get(kind) or ():
            yield from _entries(inner, replace(part, weighted=part.weighted or kind != "blend_epochized"), depth)
    if "path" in entry:
        records = {name: entry[name] for name in ("dataset_config", "split_config") if entry.get(name)}
        path = above.path.parent / entry["path"]
        split = entry.get("split_part") or above.split
        yield from _folders(replace(part, path=path, split=split, **records), depth)


def _first_problems(part: _Part, loader: EnergonLoaderConfig) -> Iterator[str]:
    meta = part.path / META
    described = _read(meta / part.dataset_config)
    if described.get("__class__") != "CrudeWebdataset":
        raise InputError(f"{meta / part.dataset_config} does not name CrudeWebdataset; prepare it as crude samples")
    splits = _read(meta / part.split_config, meta / "split.json")
    names = _split(splits["split_parts"], part)
    if not names:
        raise InputError(f"the split {part.split} of {part.path} is empty; choose another")
    shards = _read(meta / ".info.json", meta / ".info.yaml")["shard_counts"]
    # A split's names may hold ranges in braces. Its first shard is the first with the same beginning.
    excluded = splits.get("exclude") or ()
    shard = next((name for name in shards if name.startswith(names[0].partition("{")[0])), names[0])
    chosen = loader.cooker_for({**(described.get("subflavors") or {}), **part.subflavors}, part.path)
    if shard in excluded or any(chosen.check(Context(part.path, part.path))):
        return  # the cooker's section reports what is wrong with it
    if not (part.path / f"{shard}.idx").exists():
        raise InputError(f"{part.path / shard}.idx is missing; copy the whole folder, or run `energon prepare`")
    cook = load_cooker(chosen, loader.model_family)
    for name, files in islice(_samples(part.path / shard), _FIRST_SAMPLES):
        try:
            if f"{shard}/{name}" not in excluded:
                cook(files)
        except BadRow as problem:
            yield f"{part.path / shard}/{name}: {problem}"
            return


def _samples(shard: Path) -> Iterator[tuple[str, dict[str, bytes]]]:
    """Neighbouring files that have the same name up to the first dot are a sample."""

    def cut(member: tarfile.TarInfo) -> tuple[str, str]:
        extension = Path(member.name).name.partition(".")[2]
        return member.name.removesuffix(f".{extension}"), extension

    try:
        with tarfile.open(shard, "r:") as tar:
            members = (member for member in tar if member.isfile() and cut(member)[1])
            for name, group in groupby(members, lambda member: cut(member)[0]):
                yield name, {cut(member)[1]: file.read() for member in group if (file := tar.extractfile(member))}
    except (OSError, tarfile.TarError) as error:
        raise InputError(f"cannot read {shard} ({error}); copy it again") from None


def _split(splits: Mapping[str, Any], part: _Part) -> Any:
    if part.split not in splits:
        raise InputError(f"{part.path} has no split {part.split}; {suggest(part.split, splits)}")
    return splits[part.split]


def _read(*choices: Path) -> Any:
    file = next(filter(Path.exists, choices), choices[0])
    try:
        text = file.read_bytes()
        return json.loads(text) if file.suffix == ".json" else yaml.safe_load(text)
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise InputError(
            f"cannot read {file} ({' '.join(str(error).split())}); repair it, or prepare it again"
        ) from None
