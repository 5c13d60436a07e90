"""Which shards Energon reads, and how its loader reads them, under NeMo-RL's names."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

from pydantic import model_validator

from tp.config.schema import Context, Finding, Section, setting
from tp.errors import InputError, suggest
from tp.extend.energon import EnergonComponent
from tp.extend.options import NamedConfig, check_options
from tp.extend.registry import components, load, missing


class EnergonSourceConfig(Section):
    path: str = setting(..., "With Energon: a prepared folder, or a metadataset's YAML file.", min_length=1)
    split: str = setting(..., "Which of its splits.", min_length=1)
    virtual_epoch_length: int = setting(0, "With Energon: batches in an epoch of training; 0 is one pass.", ge=0)
    limit: int | None = setting(None, "With Energon: most batches to validate on; null is all.", ge=1)

    @model_validator(mode="before")
    @classmethod
    def _over_files(cls, given: Any) -> Any:
        """``path`` wins over the data set that a base config names, and ``--train-data`` sets ``data_path``."""
        if not isinstance(given, dict):
            return given
        own = {key: value for key, value in given.items() if key not in ("dataset_name", "subset", "data_path")}
        return own | ({"path": given["data_path"]} if given.get("data_path") else {})


class _ComponentConfig(NamedConfig):
    name: str
    options: dict[str, Any] = setting({}, "Its own settings.")

    def find(self) -> EnergonComponent:
        known: dict[str, EnergonComponent] = components(self.kind)
        if self.name not in known:
            what = self.kind[:-1].replace("_", " ")
            raise missing(self.kind, self.name, f"unknown {what} {self.name}; {suggest(self.name, known)}")
        return known[self.name]

    def load(self) -> tuple[Any, dict[str, Any]]:
        """Its function, and that function's keyword arguments."""
        return load(self.kind, self.name, self.find().function), dict(self._schema().model_validate(self.options))

    def check(self, context: Context) -> Iterable[Finding]:
        try:
            schema = self._schema()
        except InputError as error:
            return [Finding("name", str(error))]
        return check_options(schema, self.options, context)

    def _schema(self) -> type[Section]:
        return load(self.kind, self.name, path) if (path := self.find().options) else Section


class EnergonTaskEncoderConfig(_ComponentConfig):
    kind = "task_encoders"
    name: str = setting("generic_sft", "A registered task encoder, which tokenises and packs conversations.")


class EnergonCookerConfig(_ComponentConfig):
    kind = "cookers"
    name: str = setting("generic_conversation", "A registered cooker, which reads a sample as a conversation.")
    has_subflavors: dict[str, Any] | None = setting(
        None, "The cooker reads data sets with these subflavors; null is all."
    )

    @model_validator(mode="after")
    def _scalars(self) -> "EnergonCookerConfig":
        for name, value in (self.has_subflavors or {}).items():
            if not isinstance(value, str | int | float | None):
                raise ValueError(f"has_subflavors.{name} must be text, a number, true, false or null")
        return self

    def cooks(self, subflavors: Mapping[str, Any]) -> bool:
        return (self.has_subflavors or {}).items() <= subflavors.items()


class EnergonLoaderConfig(Section):
    model_family: Literal["text", "qwen", "smolvlm"] = setting(
        ..., "With Energon: text for any model without images, or the kind of vision-language model."
    )
    num_workers: int = setting(8, "Processes that read for each data-parallel replica; 0 reads in the rank.", ge=0)
    shuffle_buffer_size: int = setting(1000, "Samples that each worker holds and draws from at random.", ge=0)
    max_samples_per_sequence: int | None = setting(
        None, "Most samples read in a row from one shard; null is all. It does not limit a pack.", ge=1
    )
    packing_buffer_size: int | None = setting(
        None, "Samples that each worker makes packs from. A batch then counts packs; null is no packs.", ge=1
    )
    batch_grouping: Literal["auto"] = setting("auto", "The trainer groups a batch into micro-batches by tokens.")
    processor_adapter: Literal["hf_multimodal"] = setting("hf_multimodal", "The model's Hugging Face processor.")
    topology_mapper: Literal["default"] = setting("default", "One loader for each data-parallel replica.")
    task_encoder: EnergonTaskEncoderConfig = EnergonTaskEncoderConfig()
    cookers: list[EnergonCookerConfig] = setting(
        [EnergonCookerConfig()], "A data set gets the first of these whose has_subflavors it has.", min_length=1
    )
    seed_offset: int = setting(0, "Changes the order of the samples, and no other random draw.")
    prefetch_factor: int = setting(2, "Samples or packs that each worker prepares ahead.", ge=1)
    checkpoint_every_sec: float = setting(
        60.0, "Seconds between a worker's notes of its state. A resumed run reads again from the last one.", gt=0
    )
    watchdog_timeout_seconds: float | None = setting(
        60.0, "A worker that takes this long over a sample logs where it is; null is never.", gt=0
    )

    @model_validator(mode="after")
    def _fallback_is_last(self) -> "EnergonLoaderConfig":
        if not all(cooker.has_subflavors for cooker in self.cookers[:-1]):
            raise ValueError("a cooker without has_subflavors takes every sample; have only one, and put it last")
        return self

    def miniature(self) -> dict[str, Any]:
        sizes = {"num_workers": min(self.num_workers, 1), "shuffle_buffer_size": min(self.shuffle_buffer_size, 8)}
        return sizes | {"packing_buffer_size": self.packing_buffer_size and min(self.packing_buffer_size, 8)}

    def cooker_for(self, subflavors: Mapping[str, Any], name: object) -> EnergonCookerConfig:
        for cooker in self.cookers:
            if cooker.cooks(subflavors):
                return cooker
        raise InputError(f"no cooker takes {name}, whose subflavors are {dict(subflavors)}; add one to cookers")

    def check(self, context: Context) -> Iterable[Finding]:
        parts = {"task_encoder": self.task_encoder} | {f"cookers.{i}": one for i, one in enumerate(self.cookers)}
        for key, part in parts.items():
            known = components(part.kind).get(part.name)
            if known and known.families is not None and self.model_family not in known.families:
                supported = ", ".join(known.families)
                yield Finding(key, f"{part.name} supports model_family {supported} only; choose another")
