"""A training method, as the catalogue, the validator and the launcher see it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from tp.config.common import with_common_keys
from tp.config.schema import Section
from tp.errors import InputError
from tp.extend.logger import logger_section
from tp.extend.registry import load


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """Code is named by import path (``package.module:name``), so that listing a method loads none of it."""

    name: str
    """The method's id, such as ``tp/grpo``."""
    summary: str
    schema: str
    """The `Section` that is the root of its config. Importing it must not import torch."""
    run: str
    """The function that each rank calls with its `Job`."""
    version: str = "1.0"
    """``MAJOR.MINOR``. An experiment that was locked to another major version is not submitted."""
    aliases: tuple[str, ...] = ()
    runs_on: str = "tp (Megatron-core)"
    framework_versions: tuple[str, ...] = ()
    """The versions of `runs_on` that it works with, the default first."""
    framework: str | None = None
    """The distribution of `runs_on`. The node refuses to start with another version of it than the locked one."""
    per_node: bool = False
    """Whether one rank has all of a node's devices and cores, and starts the other processes itself."""
    objective: str = "val/loss"
    """The metric that ranks runs in a sweep."""
    maximize: bool = False
    flags: Mapping[str, str] = field(
        default_factory=lambda: {
            "model": "policy.model_name",
            "train-data": "data.train.data_path",
            "validation-data": "data.validation.data_path",
        }
    )
    """The key that each of ``--model``, ``--train-data`` and ``--validation-data`` sets."""
    usual: Mapping[str, str] = field(default_factory=dict)
    """For the cheat sheet of `tp new`: by key, the values that work in practice, such as ``5e-7 to 5e-6``."""
    folder: Path | None = None
    """May hold ``template.yaml`` (the lowest config layer), ``job.sbatch.j2`` (its own sbatch template), and for
    `tp new` ``config.yaml``, ``README.md`` and the `files`."""
    files: tuple[str, ...] = ()
    """More files that a new experiment starts with."""

    @classmethod
    def from_folder(cls, folder: Path) -> Recipe:
        """Reads the manifest ``recipe.yaml``, whose keys are this class's fields."""
        manifest: dict[str, Any] = yaml.safe_load((folder / "recipe.yaml").read_text(encoding="utf-8"))
        fields: dict[str, Any] = {key: tuple(v) if isinstance(v, list) else v for key, v in manifest.items()}
        return cls(folder=folder, **fields)

    def load_schema(self) -> type[Section]:
        """The method's schema, with the keys that every method has."""
        schema = load("recipes", self.name, self.schema)
        if not (isinstance(schema, type) and issubclass(schema, Section)):
            raise InputError(f"{self.schema}, the schema of {self.name}, must be a subclass of tp.Section")
        return with_common_keys(schema, logger_section())

    def file(self, name: str) -> Path | None:
        """One of the files that `folder` may hold."""
        return self.folder / name if self.folder and (self.folder / name).is_file() else None
