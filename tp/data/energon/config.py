"""The settings of ``data.backend: energon``, under NeMo-RL's names."""

from collections.abc import Iterable
from importlib.util import find_spec
from typing import Any, Literal

from pydantic import model_validator

from tp.config.schema import Context, Finding, Section, setting
from tp.data.energon.loader_config import EnergonLoaderConfig, EnergonSourceConfig

Backend = Literal["files", "energon"]
INSTALL = "megatron-energon is not installed; run: pip install 'tp-slurm[energon]'"


class EnergonData(Section):
    backend: Backend = "energon"
    train: EnergonSourceConfig
    validation: EnergonSourceConfig | None = None
    energon: EnergonLoaderConfig
    shuffle: bool = True
    skip_bad_rows: bool = setting(False, "With Energon: count and report broken samples, instead of stopping.")
    holdout: float = setting(0, "Has no effect here, but a base config may set it.", ge=0, lt=1)

    @model_validator(mode="before")
    @classmethod
    def _usual_splits(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        splits = {"train": "train", "validation": "val"}
        named = {part: {"split": splits[part]} | given[part] for part in splits if isinstance(given.get(part), dict)}
        return given | named

    def check(self, context: Context) -> Iterable[Finding]:
        from tp.data.energon.folder import check_source

        if not (find_spec("megatron") and find_spec("megatron.energon")):
            yield Finding("backend", f"{INSTALL}, unless the profile's python has it", warning=True)
        if self.train.limit:
            yield Finding("train.limit", "applies to validation only; remove it, or set virtual_epoch_length")
        if self.validation and self.validation.virtual_epoch_length:
            yield Finding("validation.virtual_epoch_length", "applies to training only; remove it, or set limit")
        if self.holdout and not self.validation:
            message = "cannot cut rows off Energon shards, so nothing is validated; set data.validation, or this to 0"
            yield Finding("holdout", message, warning=True)
        for key, source in (("train", self.train), ("validation", self.validation)):
            if source:
                yield from check_source(key, source, self.energon, context, skip_bad_rows=self.skip_bad_rows)
