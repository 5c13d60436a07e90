"""SimPO: the chosen response's mean log-prob should beat the rejected one's by a margin."""

from functools import partial

import torch.nn.functional as F
from torch import Tensor

import tp
from tp_simpo import Config, SimPO


def run(job: tp.Job[Config]) -> None:
    config = job.config
    training = tp.Training(job)
    loss = tp.Loss(partial(simpo_loss, config.simpo), per="group")

    def encode(example: tp.Example) -> list[tp.Sample] | None:
        pair = [tp.Sample(tokens.ids, tokens.trained) for tokens in training.tokenizer.pair(example)]
        if not all(sample.targets for sample in pair):
            raise tp.InputError(f"{example.origin}: a response has no token to train; remove the row")
        return pair if max(len(sample.ids) for sample in pair) <= config.policy.max_total_sequence_length else None

    training.run(
        config.policy.train_global_batch_size,
        encode,
        step=lambda rows: training.trainer.step([row.tokens for row in rows], loss),
        validate=lambda rows: training.trainer.evaluate([row.tokens for row in rows], loss),
    )


def simpo_loss(simpo: SimPO, batch: tp.Batch) -> tuple[Tensor, dict[str, Tensor]]:
    """A loss for each pair. The batch's samples alternate: chosen, rejected."""
    rewards = simpo.beta * batch.mean(batch.logprobs)
    margin = rewards[0::2] - rewards[1::2]
    return -F.logsigmoid(margin - simpo.gamma), {"margin": margin, "accuracy": margin > 0}
