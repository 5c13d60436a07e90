"""Shared prompts through linear attention, and its fused parts against torch's own operations."""

import random
from dataclasses import dataclass, replace

import pytest
import torch
import torch.nn.functional as F

from tests.fixtures.models import VOCAB, load_model
from tests.support.parity import WEIGHTED, mine, start_trainer, token_logprobs
from tp.device.attention import Tree
from tp.device.levels import levels_of
from tp.extend.blocks import LinearAttention, Norm
from tp.models.shapes import shipped_shape
from tp.trainer.batch import Sample
from tp.trainer.convolution import convolve, taps_of
from tp.trainer.norms import fused_norm

CPU = torch.device("cpu")
TREES = [Tree(1, (1, 2, 6)), Tree(2), Tree(7, (3, 1))]


def paths(trees, root):
    """For each run, the places in the row of all tokens of its sample, and how many of those are its own."""
    found = [(list(range(root)), root)] if root else []
    at = root
    for tree in trees:
        trunk = [*range(root), *range(at, at + tree.trunk)]
        found.append((trunk, tree.trunk))
        at += tree.trunk
        for length in tree.branches:
            found.append(([*trunk, *range(at, at + length)], length))
            at += length
    return found


def assert_same_with_gradients(found, expected, inputs):
    upstream = torch.randn_like(expected)
    ours, theirs = ([one, *torch.autograd.grad(one, inputs, upstream)] for one in (found, expected))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("kernel", [1, 4])
@pytest.mark.parametrize("root", [0, 1, 5])
def test_the_convolution_is_that_of_each_sample_alone(root, kernel):
    inputs = torch.randn(root + sum(tree.size for tree in TREES), 6, requires_grad=True)
    weight = torch.randn(6, kernel, requires_grad=True)
    levels = levels_of(TREES, root, CPU)
    found = levels.to_row(convolve(inputs, weight, taps_of(levels, kernel, CPU)))
    alone = [
        F.conv1d(F.pad(inputs[path].T, (kernel - 1, 0)), weight[:, None], groups=6).T[-own:]
        for path, own in paths(TREES, root)
    ]
    assert_same_with_gradients(found, F.silu(torch.cat(alone)), [inputs, weight])


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("centred", [False, True])
def test_the_fused_norm_is_torchs(centred, gated):
    inputs, gate = (torch.randn(5, 3, 8, requires_grad=True) for _ in range(2))
    weight = torch.randn(8, requires_grad=True)
    block = Norm(name="norm", hidden=8, eps=0.1, zero_centred=centred)
    found = fused_norm(inputs, weight, block, gate if gated else None)
    expected = F.rms_norm(inputs, [8], weight + centred, 0.1) * (F.silu(gate) if gated else 1)
    assert_same_with_gradients(found, expected, [inputs, weight, *[gate] * gated])


def test_a_recurrent_block_with_its_own_module_shares_no_prompts():
    @dataclass(frozen=True, kw_only=True)
    class Own(LinearAttention):
        module = "plugin:OwnModule"

    shape = shipped_shape("Qwen/Qwen3.5-9B")
    first, *rest = shape.layer_specs
    changed = replace(first, self_attention=Own(**vars(first.self_attention)))
    assert shape.branch_tokens == 32
    assert replace(shape, layer_specs=(changed, *rest)).branch_tokens is None


def groups_after(root):
    """With a root, the trunks have 1, 2 and 70 tokens. The convolution reads 4, and a chunk has 64."""
    draw = random.Random(0)

    def tokens(first, count):
        return [first] + [draw.randrange(VOCAB) for _ in range(count - 1)]

    beginning = tokens(0, root) if root else []
    groups = []
    for number, (trunk, responses) in enumerate([(1, (2, 3, 9)), (2, (1, 70, 2)), (70, (4, 5)), (20, (6,))]):
        prompt = beginning + tokens(number, trunk if root else 16 + trunk)
        groups.append(
            [
                Sample(prompt + tokens(i, length), [False] * len(prompt) + [True] * length, {"weight": 1.0 + i})
                for i, length in enumerate(responses)
            ]
        )
    return groups


def with_and_without_sharing(folder, **settings):
    from tp.trainer import loaded

    trainer = start_trainer(folder, budget=4096, **settings)
    policy = trainer._policy
    policy.optimizer.step = lambda rate: 0.0  # so the weights stay, and the gradients
    pack = loaded.pack
    rows = []
    loaded.pack = lambda *arguments: rows.append(pack(*arguments)) or rows[-1]
    found = {}
    shipped = policy.balancer
    for root in (0, 20):
        for share in (True, False):
            policy.balancer = shipped if share else replace(shipped, share=False)
            groups = mine(groups_after(root))
            logprobs = [x for group in trainer.logprobs(groups) for sample in group for x in sample]
            trainer.step(groups, WEIGHTED)
            gradients = {name: weight.main_grad.clone() for name, weight in policy.module.named_parameters()}
            found[root, share] = {"logprobs": logprobs, "gradients": gradients, "row": (rows[-1].root, rows[-1].trees)}
    return found


@pytest.fixture(scope="module")
def long_memory(tiny_models, tmp_path_factory):
    """As initialised, most heads forget within a token, and would hide a branch that starts from the wrong state."""
    model = load_model(tiny_models("qwen3_5"))
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.data -= 5
    folder = tmp_path_factory.mktemp("long-memory")
    model.save_pretrained(folder)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    ("count", "settings"),
    [
        (1, {}),
        (2, {"tp": 2}),
        (2, {"tp": 2, "megatron": {"sequence_parallel": True, "activation_checkpointing": True}}),
    ],
    ids=["alone", "tp2", "tp2, sequence parallel and recomputed"],
)
def test_sharing_prompts_changes_no_logprob_and_no_gradient(ranks, long_memory, count, settings):
    model = load_model(long_memory).requires_grad_(False)
    for rank, found in enumerate(ranks(count, with_and_without_sharing, long_memory, **settings)):
        for root, tree in ((0, Tree(17, (1, 2, 8))), (20, Tree(1, (1, 2, 8)))):
            shared, apart = found[root, True], found[root, False]
            assert shared["row"][0] == root
            assert tree in shared["row"][1]
            assert not any(tree.branches for tree in apart["row"][1])
            samples = [sample for group in groups_after(root)[rank::count] for sample in group]
            expected = torch.cat([token_logprobs(model, sample) for sample in samples]).tolist()
            assert shared["logprobs"] == pytest.approx(expected, abs=1e-4)
            assert shared["logprobs"] == pytest.approx(apart["logprobs"], abs=1e-4)
            for name, gradient in apart["gradients"].items():
                assert (shared["gradients"][name] - gradient).norm() < 1e-4 * gradient.norm(), name
