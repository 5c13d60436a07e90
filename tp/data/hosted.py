"""Data sets on Hugging Face. Each is saved once as a Parquet file, so that a node needs no network to read it."""

import os
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import quote

from tp.data.source_config import SourceConfig
from tp.errors import InputError


def saved_path(config: SourceConfig) -> Path:
    home = os.environ.get("HF_HOME") or f"{os.environ.get('XDG_CACHE_HOME', '~/.cache')}/huggingface"
    name = ",".join(quote(part or "", safe="") for part in (config.dataset_name, config.subset, config.split))
    return Path(home).expanduser() / "tp-datasets" / f"{name}.parquet"


def fetch(config: SourceConfig) -> Path:
    path = saved_path(config)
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
            rows = datasets.load_dataset(name, config.subset, split=config.split or "train", cache_dir=scratch)
        except Exception as error:  # the library has no base class for its errors
            raise InputError(
                f"cannot load the data set {name}: {' '.join(str(error).split())[:400]} Check dataset_name, subset "
                "and split, and run `hf auth login` if it is gated"
            ) from None
        rows.to_parquet(f"{scratch}/rows.parquet")
        os.replace(f"{scratch}/rows.parquet", path)
    return path
