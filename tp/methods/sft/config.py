"""SFT's settings, under NeMo-RL's key names."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Annotated, Any

from pydantic import Discriminator, Tag, model_validator

from tp.config.schema import Context, Finding, NotKnownYet, Section, setting, unused_while_off
from tp.data.config import ConversationData
from tp.data.energon.config import Backend, EnergonData
from tp.errors import InputError
from tp.extend.family import ModelShape
from tp.loop.config import BatchedPolicyConfig, CheckpointingConfig, LoopConfig
from tp.loop.method import MethodConfig, Requirements
from tp.models import hub
from tp.models.shapes import known_shape


class LoadBalancingConfig(Section):
    enabled: bool = setting(False, "Add the model family's load-balancing loss for its experts.")
    coefficient: float | None = setting(None, "The weight of that loss; null is the model's own.", gt=0)

    def check(self, context: Context) -> Iterable[Finding]:
        yield from unused_while_off(self)

    def weight(self, shape: ModelShape) -> float:
        if not self.enabled:
            return 0.0
        if shape.experts is None:
            raise InputError("the model has no experts to balance; remove sft.load_balancing_loss")
        weight = self.coefficient or shape.experts.balancing_coefficient
        if not weight:
            raise InputError("the model names no weight for this loss; set sft.load_balancing_loss.coefficient")
        return weight


class SFTLoopConfig(LoopConfig):
    only_unmask_final: bool = setting(False, "Train only the last assistant turn, and not all of them.", often=True)
    load_balancing_loss: LoadBalancingConfig = LoadBalancingConfig()

    @property
    def trains_last_turn_only(self) -> bool:
        return self.only_unmask_final


class FileData(ConversationData):
    backend: Backend = setting("files", "energon reads prepared shards, for large sets and for images.")

    @classmethod
    def variant(cls, given: Mapping[str, str]) -> type[Section]:
        return EnergonData if given.get("backend") == "energon" else cls

    @model_validator(mode="before")
    @classmethod
    def _without_energon(cls, given: Any) -> Any:
        if isinstance(given, dict) and "energon" in given and given.get("backend", "files") == "files":
            raise ValueError("data.energon is set, and data.backend is files; set that to energon")
        return given


def _reader(data: Any) -> str:
    shards = data.get("backend") == "energon" if isinstance(data, dict) else isinstance(data, EnergonData)
    return "Shards" if shards else "Files"


class SFTConfig(MethodConfig):
    sft: SFTLoopConfig = SFTLoopConfig()
    policy: BatchedPolicyConfig
    data: Annotated[Annotated[FileData, Tag("Files")] | Annotated[EnergonData, Tag("Shards")], Discriminator(_reader)]
    checkpointing: CheckpointingConfig = CheckpointingConfig()

    def check(self, context: Context) -> Iterable[Finding]:
        yield from super().check(context)
        with suppress(NotKnownYet):
            yield from self.checkpointing.check_metric(("val/accuracy", "val/reward", "val/val_loss"), "val/loss")
        with suppress(NotKnownYet):
            yield from self._check_balancing(context)
        if not isinstance(self.data, EnergonData):
            return
        yield from self._check_family(self.data.energon.model_family, context)
        schedule = self.policy.megatron_cfg.scheduler
        known = self.data.train.virtual_epoch_length or "max_num_steps" in self.sft.model_fields_set
        decays = schedule.lr_decay_style != "constant" and schedule.lr_decay_iters is None
        if self.data.energon.packing_buffer_size and decays and not known:
            yield Finding(
                "data.energon.packing_buffer_size",
                "the number of packs is not known ahead, so the run ends before the learning rate has decayed; "
                "set data.train.virtual_epoch_length or sft.max_num_steps",
                warning=True,
            )

    def requirements(self) -> Requirements:
        return Requirements(loop=self.sft, samples=self.policy.train_global_batch_size)

    def fetch(self, context: Context) -> None:
        super().fetch(context)
        if isinstance(self.data, EnergonData) and (family := self.data.energon.model_family) != "text":
            hub.fetch_tokenizer(self.policy.model_name, context)
            for finding in self._check_family(family, context):  # the model may not have been on disk before
                raise InputError(f"{finding.key}: {finding.message}")

    def _check_balancing(self, context: Context) -> Iterable[Finding]:
        try:
            shape = self.policy.known_shape(context)
        except InputError:
            return  # the model's own check reports that
        try:
            if shape:
                self.sft.load_balancing_loss.weight(shape)
        except InputError as error:
            yield Finding("sft.load_balancing_loss", str(error))

    def _check_family(self, family: str, context: Context) -> Iterable[Finding]:
        name, key = self.policy.model_name, "data.energon.model_family"
        try:
            shape = known_shape(name, context)
            folder = hub.local_folder(name, context)
        except InputError:
            return  # the policy reports it
        if family == "text" or shape is None:
            return
        if shape.vision != family:
            yield Finding(key, f"{family} does not suit {name}, a {shape.family} model; use {shape.vision or 'text'}")
        elif folder and not any(folder.glob("*processor_config.json")):
            yield Finding(key, f"{folder} has no preprocessor_config.json; save the model's processor there")
