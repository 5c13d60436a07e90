"""SFT: raise the log-prob of the assistant's tokens."""

from contextlib import closing
from importlib.util import find_spec

from tp.data.energon.config import INSTALL, EnergonData
from tp.data.example import Example
from tp.errors import JobError
from tp.loop.training import Training
from tp.methods.sft.config import SFTConfig
from tp.runs.job import Job
from tp.trainer.batch import Loss, Sample

LOSS = Loss(lambda batch: (-batch.logprobs, {"entropy": batch.entropy}))


def run(job: Job[SFTConfig]) -> None:
    config = job.config
    if isinstance(config.data, EnergonData):
        _run_on_shards(job, config.data)
        return
    training = Training(job)
    balancing = config.sft.load_balancing_loss.weight(training.trainer._shape)

    def encode(example: Example) -> list[Sample] | None:
        tokens = training.tokenizer.conversation(example, last_only=config.sft.only_unmask_final)
        fits = len(tokens.ids) <= config.policy.max_total_sequence_length
        return [Sample(tokens.ids, tokens.trained)] if fits else None

    training.run(
        config.policy.train_global_batch_size,
        encode,
        step=lambda rows: training.trainer.step([row.tokens for row in rows], LOSS, load_balancing=balancing),
        validate=lambda rows: training.trainer.evaluate([row.tokens for row in rows], LOSS),
    )


def _run_on_shards(job: Job[SFTConfig], data: EnergonData) -> None:
    if not find_spec("megatron.energon"):
        raise JobError(INSTALL)
    from tp.methods.sft.energon import open_loaders

    training = Training(job)
    loader, held_out = open_loaders(job, data, training)
    balancing = job.config.sft.load_balancing_loss.weight(training.trainer._shape)

    def step(packs: list[list[Sample]]) -> dict[str, float]:
        groups = [[sample] for pack in packs for sample in pack]
        metrics = training.trainer.step(groups, LOSS, load_balancing=balancing)
        return metrics | {"skipped_rows": loader.skipped}

    with closing(loader):
        size = job.config.policy.train_global_batch_size
        training.run_on(loader, held_out, size, step, validate=lambda rows: training.trainer.evaluate(rows, LOSS))
    if loader.skipped and job.rank == 0:
        print(f"{loader.skipped} broken samples were skipped, as data.skip_bad_rows allows")
