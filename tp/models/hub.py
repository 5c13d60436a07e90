"""Finds a model's files, in a folder or in the Hugging Face cache, and downloads those that are missing."""

import json
import os
import re
from pathlib import Path

from tp.config.schema import Context
from tp.errors import InputError

_MODEL_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_TOKENIZER_FILES = ("chat_template.jinja", "special_tokens_map.json", "generation_config.json", "tokenizer.json")
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "chat_template.json")
WEIGHT_INDEX = "model.safetensors.index.json"


def local_folder(name: str, context: Context) -> Path | None:
    """The folder that ``name`` means, or None where it is a model id."""
    folder = context.locate(name)
    if folder.is_dir():
        return folder
    if not _MODEL_ID.fullmatch(name):
        raise InputError(f"{name} is neither a folder nor a Hugging Face id such as Qwen/Qwen3-1.7B; check the path")
    return None


def cached_folder(name: str, context: Context) -> Path | None:
    """The model's folder if it is on disk already. It reads the cache itself: the client takes 0.2 s to import."""
    if folder := local_folder(name, context):
        return folder
    home = os.environ.get("HF_HOME") or f"{os.environ.get('XDG_CACHE_HOME', '~/.cache')}/huggingface"
    repository = Path(os.environ.get("HF_HUB_CACHE") or f"{home}/hub").expanduser() / f"models/{name}".replace(
        "/", "--"
    )
    try:
        folder = repository / "snapshots" / (repository / "refs/main").read_text().strip()
    except OSError:
        return None
    return folder if (folder / "config.json").exists() else None


def fetch_tokenizer(name: str, context: Context) -> Path:
    """The folder with the tokenizer's files."""
    if folder := local_folder(name, context):
        return folder
    folder = cached_folder(name, context)
    if folder and _holds_tokenizer(folder):
        return folder  # asking for files that a model lacks would make an offline node wait for time-outs
    folder = _fetch(name, "tokenizer_config.json").parent
    _fetch_optional(name, "config.json")
    for file in _PROCESSOR_FILES * _sees(folder) + _TOKENIZER_FILES:
        _fetch_optional(name, file)
    if not (folder / "tokenizer.json").exists():
        for file in ("tokenizer.model", "vocab.json", "merges.txt"):
            _fetch_optional(name, file)
    return folder


def tokenizer_at_hand(name: str, context: Context) -> Path | None:
    folder = cached_folder(name, context)
    if folder is None or not (folder / "tokenizer.json").exists():
        return None
    return folder if local_folder(name, context) or _holds_tokenizer(folder) else None


def _holds_tokenizer(folder: Path) -> bool:
    """The vocabulary is downloaded last, so whatever else the model has is there too."""
    needed = [["tokenizer_config.json"], ["tokenizer.json", "tokenizer.model", "merges.txt"]]
    needed += [[*_PROCESSOR_FILES[:2]]] * _sees(folder)
    return all(any((folder / file).exists() for file in either) for either in needed)


def has_chat_template(folder: Path) -> bool:
    file = folder / "tokenizer_config.json"
    return any(folder.glob("*chat_template*")) or (file.is_file() and b'"chat_template"' in file.read_bytes())


def _sees(folder: Path) -> bool:
    return (config := folder / "config.json").exists() and b'"vision_config"' in config.read_bytes()


def fetch_config(name: str, context: Context) -> Path:
    """The folder with config.json, which is all that planning needs."""
    return cached_folder(name, context) or _fetch(name, "config.json").parent


def fetch_model(name: str, context: Context) -> Path:
    """The folder with config.json and the safetensors."""
    if folder := local_folder(name, context):
        if not any(folder.glob("*.safetensors")):
            raise InputError(f"{folder} has no .safetensors file; save the model with save_pretrained")
        return folder
    folder = fetch_config(name, context)
    if not any(folder.glob("*.safetensors")):
        _fetch_optional(name, "generation_config.json")
    index = None if (folder / "model.safetensors").exists() else _fetch_optional(name, WEIGHT_INDEX)
    for file in sorted(set(json.loads(index.read_text())["weight_map"].values())) if index else ["model.safetensors"]:
        _fetch(name, file)
    return folder


def _fetch(name: str, file: str) -> Path:
    if path := _fetch_optional(name, file):
        return path
    raise InputError(f"the model {name} has no {file} on Hugging Face; check the id, or give a folder")


def _fetch_optional(name: str, file: str) -> Path | None:
    """The cache answers first, also for a file that is known not to exist, so a node needs no network."""
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    cached = try_to_load_from_cache(name, file)
    if cached is not None:
        return Path(cached) if isinstance(cached, str) else None
    try:
        return Path(hf_hub_download(name, file))
    except errors.RemoteEntryNotFoundError:
        return None
    except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError, errors.HFValidationError) as error:
        optional = file in (*_TOKENIZER_FILES, *_PROCESSOR_FILES, WEIGHT_INDEX)
        if isinstance(error, errors.LocalEntryNotFoundError) and optional:
            return None  # offline, with a cache that was filled by another program
        raise InputError(
            f"cannot download {file} of the model {name} ({type(error).__name__}); check the id and the network, "
            "run `hf auth login` if it is gated, or give a folder"
        ) from None
