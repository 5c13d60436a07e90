"""Data sets on Hugging Face. Each is saved once as a Parquet file, so that a node needs no network to read it."""

import os
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import quote

from tp.cluster.caches import hub_home
from tp.config.schema import Context
from tp.data.source_config import SourceConfig
from tp.errors import InputError


def commit_key(config: SourceConfig) -> str:
    """For `Context._commits`."""
    return f"datasets/{config.dataset_name},{config.subset or ''},{config.split or ''}@{config.revision or 'main'}"


def saved_path(config: SourceConfig, context: Context) -> Path:
    return _path(config, _revision(config, context))


def saved_commit(path: Path) -> str | None:
    """None for a file that tp 0.1.0 saved, and for a data set that is a folder."""
    with suppress(FileNotFoundError):
        return path.with_suffix(".commit").read_text() or None
    return None


def fetch(config: SourceConfig, context: Context) -> Path:
    revision = _revision(config, context)
    path = _path(config, revision)
    if path.exists():
        return path
    name = config.dataset_name
    try:
        import datasets
    except ImportError:
        raise InputError(f"downloading {name} needs the datasets library; run: pip install datasets") from None
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=path.parent) as scratch:
        try:
            builder = datasets.load_dataset_builder(name, config.subset, revision=revision, cache_dir=scratch)
            rows = _only_split(builder, config.split or "train")
        except Exception as error:  # the library has no base class for its errors
            raise InputError(
                f"cannot load the data set {name}: {' '.join(str(error).split())[:400]} Check dataset_name, subset, "
                "split and revision, and run `hf auth login` if it is gated"
            ) from None
        rows.to_parquet(f"{scratch}/rows.parquet")
        path.with_suffix(".commit").write_text(builder.hash if builder.repo_id else "")
        os.replace(f"{scratch}/rows.parquet", path)
    return path


def _only_split(builder: Any, split: str) -> Any:
    """The library would download and prepare all of them. A split may read ``train[:100]+test``."""
    files = builder.config.data_files
    named = {part.partition("[")[0].strip() for part in split.split("+")}
    if files and named <= set(map(str, files)):
        for other in [name for name in files if str(name) not in named]:
            del files[other]
        builder.info.splits = None  # or else it would check the sizes of those too
    builder.download_and_prepare()
    return builder.as_dataset(split=split)


def _revision(config: SourceConfig, context: Context) -> str | None:
    """The one that is asked for, as long as its saved file is of the run's commit."""
    commit = dict(context._commits).get(commit_key(config))
    path = _path(config, config.revision)
    return config.revision if commit is None or (path.exists() and saved_commit(path) == commit) else commit


def _path(config: SourceConfig, revision: str | None) -> Path:
    parts = (config.dataset_name, config.subset, config.split, *([revision] if revision else []))
    name = ",".join(quote(part or "", safe="") for part in parts)
    return hub_home() / "tp-datasets" / f"{name}.parquet"
