"""The models, tokenizer, data and code that a config leads to. The login node and the compute node see them alike."""

import json
import os
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Literal

from tp.config.keys import value_at
from tp.config.schema import NotKnownYet
from tp.data import hosted
from tp.data.config import DataConfig, TokenizerConfig
from tp.data.energon.config import EnergonData
from tp.data.energon.folder import META
from tp.data.files import find_files
from tp.data.source import files_of
from tp.data.source_config import SourceConfig
from tp.errors import InputError
from tp.extend.naming import is_local
from tp.lab.resolve import Resolved
from tp.loop.undeclared import as_method
from tp.models import hub
from tp.models.headers import weight_files
from tp.models.revisions import model_key
from tp.runs.compare import flatten
from tp.runs.digests import files_under
from tp.runs.pins import MODEL, TOKENIZER, TRAINING_DATA, VALIDATION_DATA, Pin, fingerprint

_Part = Literal["train", "validation"]
_TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
    *("chat_template.jinja", "generation_config.json"),
)
_RECORDS = (".yaml", ".yml", ".json", ".uuid")
"""Those of Energon, which list the shards and their samples."""
_UNPINNED_KEYS = {"data_path", "dataset_name", "revision", "prompt_file", "system_prompt_file", "skip_bad_rows"}
"""Settings that change no row, or that say where something lies. What lies there counts instead."""
_NAMES_CODE = ("name", "function", "type", "id")
_PINNED_KEYS = SourceConfig.model_fields.keys() - _UNPINNED_KEYS


@dataclass
class Input:
    names: list[str] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)
    settings: list[object] = field(default_factory=list)
    """What else decides its content."""
    commits: dict[str, str] = field(default_factory=dict)
    """Of what comes from Hugging Face."""
    named: dict[str, list[Path]] = field(default_factory=dict)
    """The paths in the config that a snapshot may copy, with their files."""

    def add_path(self, path: str, files: list[Path], *, copied: bool = True) -> None:
        self.names.append(path)
        self.files += files
        if copied:
            self.named[path] = files

    def pin(self) -> Pin:
        settings = json.dumps(self.settings, sort_keys=True, default=str)
        return Pin(source=", ".join(self.names), fingerprint=fingerprint(self.files, settings))


def inputs_of(resolved: Resolved) -> dict[str, Input]:
    """Those that are at hand. It downloads nothing, and leaves it to their readers to say what is missing."""
    found = {}
    for what, find in _Finder(resolved).finders():
        with suppress(NotKnownYet, InputError, OSError):
            one = find()
            if (one.files or one.settings) and all(file.is_file() for file in one.files):
                found[what] = one
    return found


def pins_of(resolved: Resolved, only: Container[str] | None = None) -> dict[str, Pin]:
    return {what: one.pin() for what, one in inputs_of(resolved).items() if only is None or what in only}


def loose_code(resolved: Resolved) -> dict[str, Path]:
    """The files of rewards and the like that a snapshot does not hold, by their paths as typed."""
    context, found = resolved.context, {}
    for key, name in flatten(resolved.stored).items():
        if key.rpartition(".")[2] in _NAMES_CODE and isinstance(name, str) and is_local(name):
            path = name if name.endswith(".py") else name.rpartition(":")[0]
            file = Path(os.path.normpath(context.locate(path)))
            is_copied = file.is_relative_to(context.folder) or file.is_relative_to(context.lab / "common")
            if os.path.isfile(file) and not is_copied:
                found[path] = file
    return found


class _Finder:
    def __init__(self, resolved: Resolved) -> None:
        self._resolved = resolved
        self._context = resolved.context
        self._method = as_method(resolved.config)
        self._sections = list(resolved.sections.values())

    def finders(self) -> Iterator[tuple[str, Callable[[], Input]]]:
        yield MODEL, lambda: self._model(self._policy_name())
        with suppress(NotKnownYet):
            for role, model in self._method.requirements().models.items() if self._method else ():
                yield f"the {role}", partial(self._model, model.name)
        yield TOKENIZER, self._tokenizer
        yield TRAINING_DATA, partial(self._data, "train")
        yield VALIDATION_DATA, partial(self._data, "validation")
        for path, file in loose_code(self._resolved).items():
            yield f"the code in {file.name}", partial(Input, [path], [file])

    def _flagged(self, flag: str) -> list[str]:
        """A method on another trainer says with its flags which keys name the model and the data."""
        key = self._resolved.recipe.flags.get(flag)
        value = value_at(self._resolved.stored, key.split(".")) if key else None
        values = [one for one in (value if isinstance(value, list) else [value]) if isinstance(one, str)]
        if any("${" in one for one in values):
            raise NotKnownYet(key)
        return values

    def _policy_name(self) -> str:
        names = [self._method.policy.model_name] if self._method else self._flagged("model")
        if not names:
            raise NotKnownYet("model")
        return names[0]

    def _folder(self, name: str) -> tuple[Path, Input]:
        folder = hub.cached_folder(name, self._context)
        if folder is None:
            raise NotKnownYet(name)
        if hub.local_folder(name, self._context):
            return folder, Input([name])
        return folder, Input([f"{name} at {folder.name[:7]}"], commits={model_key(name, self._context): folder.name})

    def _model(self, name: str) -> Input:
        folder, found = self._folder(name)
        found.files += [folder / "config.json", *weight_files(folder)]
        return found

    def _tokenizer(self) -> Input:
        configs = [one for one in self._sections if isinstance(one, TokenizerConfig)]
        config = self._method.policy.tokenizer if self._method else next(iter(configs), TokenizerConfig())
        folder, found = self._folder(config.name or self._policy_name())
        found.files += [folder / name for name in _TOKENIZER_FILES if (folder / name).exists()]
        template = config.chat_template
        if template and "{" not in template and (file := self._context.locate(template)).is_file():
            found.add_path(template, [file])
        return found

    def _data(self, part: _Part) -> Input:
        found = Input()
        configs = [one for one in self._sections if isinstance(one, DataConfig | EnergonData)]
        for config in configs:
            if isinstance(config, DataConfig):
                for source in config.sources(part).values():
                    self._add_source(found, source, part)
            elif shards := config.train if part == "train" else config.validation:
                place = self._context.locate(shards.path)
                records = [place] if place.is_file() else [place / META / name for name in files_under(place / META)]
                found.add_path(shards.path, [file for file in records if file.suffix in _RECORDS], copied=False)
        for path in () if configs else self._flagged(f"{part}-data"):
            found.add_path(path, find_files(path, self._context))
        if part == "validation" and self._method and (found.files or any(map(_holds_out, configs))):
            most = self._method.requirements().loop.max_val_samples
            found.names.append(f"max_val_samples {most}")
            found.settings.append(most)
        return found

    def _add_source(self, found: Input, source: SourceConfig, part: _Part) -> None:
        if source._blank_rows():
            return
        if source.data_path:
            files = files_of(source, self._context)
            # A folder from save_to_disk is more than its rows' files.
            found.add_path(source.data_path, files, copied=not any(file.suffix == ".arrow" for file in files))
        else:
            file = hosted.saved_path(source, self._context)
            found.add_path(str(source.dataset_name), [file], copied=False)
            if commit := hosted.saved_commit(file):
                found.commits[hosted.commit_key(source)] = commit
        for path in filter(None, (source.prompt_file, source.system_prompt_file)):
            found.add_path(path, [self._context.locate(path)])
        if part == "validation":  # a checkpoint has a fingerprint of the training rows themselves
            found.settings.append(source.model_dump(include=_PINNED_KEYS, exclude_defaults=True))


def _holds_out(config: DataConfig | EnergonData) -> bool:
    sources = config.sources("train").values() if isinstance(config, DataConfig) else ()
    return any(config.holdout or source.split_validation_size for source in sources)
