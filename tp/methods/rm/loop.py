"""A reward model: a scalar head at a conversation's last token learns to score the chosen one above the rejected."""

import torch.nn.functional as F
from torch import Tensor

from tp.data.example import Example
from tp.loop.training import Training
from tp.methods.rm.config import RMConfig
from tp.rl.reward_models import read_at_end
from tp.runs.job import Job
from tp.trainer.batch import Loss, Sample, ValueBatch


def run(job: Job[RMConfig]) -> None:
    policy = job.config.policy
    training = Training(job)
    loss = Loss(bradley_terry_loss, per="group")

    def encode(example: Example) -> list[Sample] | None:
        assert example.chosen is not None and example.rejected is not None
        pair = [training.tokenizer.whole(example, example.messages + own) for own in (example.chosen, example.rejected)]
        return list(map(read_at_end, pair)) if max(map(len, pair)) <= policy.max_total_sequence_length else None

    training.run(
        policy.train_global_batch_size,
        encode,
        step=lambda rows: training.trainer.step([row.tokens for row in rows], loss),
        validate=lambda rows: training.trainer.evaluate([row.tokens for row in rows], loss),
    )


def bradley_terry_loss(batch: ValueBatch) -> tuple[Tensor, dict[str, Tensor]]:
    """Samples alternate: chosen, rejected. Each has one value."""
    chosen = batch.values[0::2]
    rejected = batch.values[1::2]
    metrics = {"accuracy": chosen > rejected, "margin": chosen - rejected}
    metrics |= {"reward_chosen": chosen, "reward_rejected": rejected}
    return -F.logsigmoid(chosen - rejected), metrics
