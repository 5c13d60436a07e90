"""The same few steps by tp's trainer and by transformers with torch's AdamW."""

import random
from functools import cache

import torch

from tests.fixtures.models import VOCAB, load_model
from tp.trainer.batch import Loss, Sample

RATE = 1e-3
WEIGHTED = Loss(lambda batch: (-batch["weight"] * batch.logprobs, {"entropy": batch.entropy}))


def batches(steps=3, groups=3):
    """Groups of unequal size and length, with untrained tokens in the middle and a response of one token.

    In every other step the prompts begin alike.
    """
    draw = random.Random(0)

    def tokens(least, most):
        return [draw.randrange(VOCAB) for _ in range(draw.randint(least, most))]

    def group(size, alike):
        prompt = list(range(10 * alike)) + tokens(3, 40)
        responses = [tokens(1, 1), *(tokens(2, 30) for _ in range(size - 1))]
        return [
            Sample(
                prompt + response,
                [False] * len(prompt) + [i % 5 != 3 for i in range(len(response))],
                {"weight": draw.uniform(0.2, 2)},
            )
            for response in responses
        ]

    return [[group(2 + i, step % 2) for i in range(groups)] for step in range(steps)]


def token_logprobs(model, sample, temperature=1.0):
    ids = torch.tensor([sample.ids])
    logprobs = (model(input_ids=ids, use_cache=False).logits[0, :-1] / temperature).log_softmax(-1)
    return logprobs.gather(1, ids[0, 1:, None])[torch.tensor(sample.trained[1:]), 0]


def weighted_loss(model, groups):
    samples = [sample for group in groups for sample in group]
    total = sum(-sample.extras["weight"] * token_logprobs(model, sample).sum() for sample in samples)
    return total / sum(sum(sample.trained) for sample in samples)


def by_transformers(model, steps, loss=weighted_loss):
    """Loss and gradient norm of each step, one after the other. Each sequence is computed alone."""
    model = model if isinstance(model, torch.nn.Module) else load_model(model)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    decays = [
        {"params": [p for p in trained if (p.dim() > 1) == decay], "weight_decay": 0.01 * decay} for decay in (0, 1)
    ]
    optimizer, figures = torch.optim.AdamW(decays, lr=RATE), []
    for groups in steps:
        optimizer.zero_grad()
        (value := loss(model, groups)).backward()
        figures += [value.item(), torch.nn.utils.clip_grad_norm_(trained, 1.0).item()]
        optimizer.step()
    return figures


def policy(folder, tp=1, pp=1, ep=1, cp=1, budget=96, megatron=(), **more):
    layout = {"tensor_model_parallel_size": tp, "pipeline_model_parallel_size": pp, "expert_model_parallel_size": ep}
    layout["context_parallel_size"] = cp
    return {
        "model_name": str(folder),
        "optimizer": {"kwargs": {"lr": RATE}},
        "sequence_packing": {"train_mb_tokens": budget},
        "logprob_chunk_size": 16,
        "megatron_cfg": layout | dict(megatron),
        **more,
    }


@cache
def _share_megatrons_groups():
    """Trainers that need the same group get one. Megatron's gradient hooks keep a model alive, and with it its groups.

    Each group has a thread that polls, so the groups of earlier trainers would make the later ones many times as slow.
    """
    from megatron.core import parallel_state

    create, made = parallel_state.create_group, {}

    def shared(ranks, *, group_desc, **options):
        key = (group_desc, tuple(ranks))
        if key not in made:
            made[key] = create(ranks, group_desc=group_desc, **options)
        return made[key]

    parallel_state.create_group = shared


def start_trainer(folder, device="cpu", setup=(), **settings):
    from tp.device import world
    from tp.models.shapes import read_shape
    from tp.trainer.config import PolicyConfig
    from tp.trainer.stored import Safetensors
    from tp.trainer.trainer import Setup, Trainer

    config = PolicyConfig.model_validate(policy(folder, **settings))
    if device == "cpu":
        _share_megatrons_groups()
    device = world.start(device)
    shape = read_shape(folder, config.hf_config_overrides)
    return Trainer(Setup(policy=config, shape=shape, weights=Safetensors(folder), device=device, **dict(setup)))


def mine(groups):
    from tp.device import world

    return groups[world.rank() :: world.size()]


def figures(trainer, steps, loss=WEIGHTED):
    results = [trainer.step(mine(groups), loss) for groups in steps]
    return [result[name] for result in results for name in ("loss", "grad_norm")]


def by_tp(folder, steps, **settings):
    return figures(start_trainer(folder, **settings), steps)


def in_one_world(cases):
    """What each of the named functions returns. They share a world, since starting one takes long."""
    from tp.device import world

    world.start("cpu")
    results = {}
    for name, case in cases.items():
        print(f"running the case {name}", flush=True)  # shown where one fails
        results[name] = case()
        world.barrier()
    return results
