"""Puts together what reads ``data.backend: energon``: the processor, the task encoder, the tower and the feeds."""

from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from typing import Any

from megatron.core import parallel_state

from tp.data.energon.config import EnergonData
from tp.data.energon.folder import WEIGHTED, locate
from tp.data.energon.loader import Shards
from tp.data.energon.loader_config import EnergonSourceConfig
from tp.data.energon.pipeline import Pipeline
from tp.data.energon.processor import Processor
from tp.device import world
from tp.errors import InputError
from tp.extend.energon import Encoded
from tp.loop.training import Training
from tp.methods.sft.config import SFTConfig
from tp.methods.sft.shards import ShardLoader
from tp.models import hub
from tp.runs.job import Job
from tp.trainer.batch import Sample
from tp.trainer.vision import VisionTower

_WITHOUT_EFFECT_ON_ORDER = {"prefetch_factor", "checkpoint_every_sec", "watchdog_timeout_seconds"}


def open_loaders(
    job: Job[SFTConfig], data: EnergonData, training: Training
) -> tuple[ShardLoader, Callable[[], ShardLoader] | None]:
    """The training rows, and what opens the validation rows."""
    config = job.config
    policy = config.policy
    loop = config.sft
    size = config.policy.train_global_batch_size
    replicas = world.gather(parallel_state.get_data_parallel_rank())
    readers = [replicas.index(replica) for replica in range(max(replicas) + 1)]
    folder = None if data.energon.model_family == "text" else hub.fetch_tokenizer(policy.model_name, job.context)
    processor = Processor(training.tokenizer, folder, loop.only_unmask_final)
    encoder, options = data.energon.task_encoder.load()
    pipeline = Pipeline(data.energon, encoder(processor, **options), policy.max_total_sequence_length)
    if folder and world.rank() in readers:
        device = world.start(job.device)
        tower = VisionTower(folder, device, world.precision(policy.precision, device))

    def to_sample(encoded: Encoded) -> Sample:
        media = tower.embed(encoded.ids, encoded.images) if encoded.images else None
        return Sample(encoded.ids, encoded.trained, media=media)

    def opener(source: EnergonSourceConfig, **reading: Any) -> partial[ShardLoader]:
        place = {"replica": replicas[world.rank()], "replicas": len(readers)}
        shards = Shards(path=locate(source, job.context), split=source.split, pipeline=pipeline, **place, **reading)
        common: dict[str, Any] = {"to_sample": to_sample, "clock": training.clock, "skip_bad_rows": data.skip_bad_rows}
        return partial(ShardLoader, shards=shards, survey=shards.survey(), readers=readers, **common)

    batches = data.train.virtual_epoch_length * loop.max_num_epochs
    loader = opener(data.train, training=True, seed=loop.seed if data.shuffle else None)(
        passes=None if batches else loop.max_num_epochs, limit=batches * size or None
    )
    if loader.survey.endless and not batches:
        raise InputError(f"{data.train.path} {WEIGHTED}")
    settings = data.energon.model_dump(mode="json", exclude=_WITHOUT_EFFECT_ON_ORDER)
    loader.fingerprint = {f"data.energon.{key}": value for key, value in settings.items()} | {
        "the training data": loader.survey.fingerprint,
        "the seed or shuffling": loader.shards.seed,
        "the tokenizer, its template or the processor": processor.fingerprint(),
        "the number of data-parallel replicas": len(readers),
        "policy.max_total_sequence_length": data.energon.packing_buffer_size and pipeline.limit,
        "the version of megatron-energon": version("megatron-energon"),
    }
    held = data.validation
    if not held:
        return loader, None
    return loader, partial(opener(held, training=False), limit=held.limit and held.limit * size)
