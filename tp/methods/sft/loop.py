"""SFT: raise the log-prob of the assistant's tokens."""

from tp.data.example import Example
from tp.methods.sft.config import SFTConfig
from tp.methods.training import Training
from tp.runs.job import Job
from tp.trainer.batch import Loss, Sample

LOSS = Loss(lambda batch: (-batch.logprobs, {"entropy": batch.entropy}))


def run(job: Job) -> None:
    config: SFTConfig = job.config
    training = Training(job, config.sft)

    def encode(example: Example) -> list[Sample] | None:
        tokens = training.tokenizer.conversation(example, last_only=config.sft.only_unmask_final)
        fits = len(tokens.ids) <= config.policy.max_total_sequence_length
        return [Sample(tokens.ids, tokens.trained)] if fits else None

    training.run(
        config.policy.train_global_batch_size,
        encode,
        step=lambda rows: training.trainer.step([row.tokens for row in rows], LOSS),
        validate=lambda rows: training.trainer.evaluate([row.tokens for row in rows], LOSS),
    )
