"""DPO: make the chosen response gain more log-prob over the initial model than the rejected one."""

from functools import partial

import torch.nn.functional as F
from torch import Tensor

from tp.data.example import Example
from tp.errors import InputError
from tp.loop.data_loader import EncodedRow
from tp.loop.training import Training
from tp.methods.dpo.config import DPOConfig, DPOLoopConfig
from tp.runs.job import Job
from tp.trainer.batch import Batch, Loss, Sample, with_extra


def run(job: Job[DPOConfig]) -> None:
    config = job.config
    training = Training(job)
    trainer = training.trainer
    loss = Loss(partial(preference_loss, config.dpo), per="group")

    def encode(example: Example) -> list[Sample] | None:
        pair = [Sample(tokens.ids, tokens.trained) for tokens in training.tokenizer.pair(example)]
        if not all(sample.targets for sample in pair):
            raise InputError(f"{example.origin}: a response has no token to train; fill it in, or remove the row")
        return pair if max(len(sample.ids) for sample in pair) <= config.policy.max_total_sequence_length else None

    def referenced(rows: list[EncodedRow[list[Sample]]]) -> list[list[Sample]]:
        pairs = [row.tokens for row in rows]
        return with_extra(pairs, "reference", trainer.logprobs(pairs, reference=True))

    training.run(
        config.policy.train_global_batch_size,
        encode,
        step=lambda rows: trainer.step(referenced(rows), loss),
        validate=lambda rows: trainer.evaluate(referenced(rows), loss),
    )


def preference_loss(config: DPOLoopConfig, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
    """Samples alternate: chosen, rejected."""
    gain = batch.logprobs - batch["reference"]
    rewards = batch.mean(gain) if config.preference_average_log_probs else batch.sum(gain)
    chosen = rewards[0::2]
    rejected = rewards[1::2]
    preference = -F.logsigmoid(config.reference_policy_kl_penalty * (chosen - rejected))
    sft = -(batch.mean if config.sft_average_log_probs else batch.sum)(batch.logprobs)[0::2]
    metrics = {"preference_loss": preference, "sft_loss": sft, "accuracy": chosen > rejected}
    metrics |= {"margin": chosen - rejected, "reward_chosen": chosen, "reward_rejected": rejected}
    return config.preference_loss_weight * preference + config.sft_loss_weight * sft, metrics
