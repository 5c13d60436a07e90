"""Finds a model's files, in a folder or in the Hugging Face cache, and downloads those that are missing."""

import json
import re
from pathlib import Path

from tp.cluster.caches import hub_cache
from tp.config.schema import Context
from tp.errors import InputError
from tp.models.revisions import model_revision

_MODEL_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_COMMIT = re.compile(r"[0-9a-f]{40}")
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
    repository = hub_cache() / f"models/{name}".replace("/", "--")
    revision = model_revision(name, context)
    try:
        commit = revision if _COMMIT.fullmatch(revision) else (repository / "refs" / revision).read_text().strip()
    except OSError:
        return None
    folder = repository / "snapshots" / commit
    return folder if (folder / "config.json").exists() else None


def fetch_tokenizer(name: str, context: Context) -> Path:
    """The folder with the tokenizer's files."""
    if folder := local_folder(name, context):
        return folder
    folder = cached_folder(name, context)
    if folder and _holds_tokenizer(folder):
        return folder  # asking for files that a model lacks would make an offline node wait for time-outs
    revision = folder.name if folder else model_revision(name, context)
    folder = _fetch(name, "tokenizer_config.json", revision).parent
    commit = folder.name  # a branch may move between two files
    _fetch_optional(name, "config.json", commit)
    is_others_cache = (folder / "tokenizer.json").exists()
    for file in _PROCESSOR_FILES * _sees(folder) + _TOKENIZER_FILES:
        try:
            _fetch_optional(name, file, commit)
        except _Offline:
            if not is_others_cache:  # another program has taken what it needs for text, and that will do
                raise
    if not (folder / "tokenizer.json").exists():
        for file in ("tokenizer.model", "vocab.json", "merges.txt"):
            _fetch_optional(name, file, commit)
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
    return cached_folder(name, context) or _fetch(name, "config.json", model_revision(name, context)).parent


def fetch_model(name: str, context: Context) -> Path:
    """The folder with config.json and the safetensors."""
    if folder := local_folder(name, context):
        if not any(folder.glob("*.safetensors")):
            raise InputError(f"{folder} has no .safetensors file; save the model with save_pretrained")
        return folder
    folder = fetch_config(name, context)
    commit = folder.name
    if not any(folder.glob("*.safetensors")):
        _fetch_optional(name, "generation_config.json", commit)
    index = None if (folder / "model.safetensors").exists() else _fetch_optional(name, WEIGHT_INDEX, commit)
    for file in sorted(set(json.loads(index.read_text())["weight_map"].values())) if index else ["model.safetensors"]:
        _fetch(name, file, commit)
    return folder


class _Offline(InputError):
    """The Hub cannot be reached from here."""


def _fetch(name: str, file: str, revision: str) -> Path:
    if path := _fetch_optional(name, file, revision):
        return path
    raise InputError(f"the model {name} has no {file} on Hugging Face; check the id, or give a folder")


def _fetch_optional(name: str, file: str, revision: str) -> Path | None:
    """None only where the Hub has said that there is no such file. The cache answers first, also with that."""
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    cached = try_to_load_from_cache(name, file, revision=revision)
    if cached is not None:
        return Path(cached) if isinstance(cached, str) else None
    try:
        return Path(hf_hub_download(name, file, revision=revision))
    except errors.RemoteEntryNotFoundError:
        return None
    except errors.RevisionNotFoundError:
        raise InputError(f"the model {name} has no revision {revision} on Hugging Face; check model_revision") from None
    except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError, errors.HFValidationError) as error:
        problem = f"cannot download {file} of the model {name}"
        answers = [one for one in (error, error.__cause__) if isinstance(one, errors.HfHubHTTPError)]
        status = answers[-1].response.status_code if answers else None
        if status == 404 and isinstance(error, errors.LocalEntryNotFoundError):
            return None  # from a mirror, which leaves out the Hub's header that names what is missing
        if status and (status >= 500 or status == 429):
            raise InputError(f"{problem}, since Hugging Face answers with {status}; try again later") from None
        kind = InputError if answers else _Offline
        fix = "check the id and the network, run `hf auth login` if it is gated, or give a folder"
        raise kind(f"{problem} ({type(error).__name__}); {fix}") from None
