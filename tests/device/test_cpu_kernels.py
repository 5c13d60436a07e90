"""The CPU's own products and paged attention, against torch's plain ones."""

from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F

from tp.device import products
from tp.device.vllm_cpu_attention import cpu_attention_with_kv_cache, cpu_attn_reshape_and_cache

pytestmark = pytest.mark.slow
ONEDNN = torch.backends.mkldnn.is_available()


def compare_products(capability):
    """Returns how many went through oneDNN."""
    with patch("torch.backends.cpu.get_cpu_capability", return_value=capability):
        products.prefer_onednn()
    torch.manual_seed(0)
    left, right = torch.randn(130, 140, requires_grad=True), torch.randn(150, 140)
    pairs = [(left, right.T), (left, right.T.contiguous()), (left[:5], right.T), (left.T, right[:130])]
    with patch.object(products, "_linear", wraps=products._linear) as onednn:
        for a, b in [*pairs, (left, right[:1].expand(140, -1)), (left[:0], right.T)]:
            torch.testing.assert_close(a @ b, (a.double() @ b.double()).float(), atol=1e-4, rtol=1e-4)
        (left @ right.T).sum().backward()
    torch.testing.assert_close(left.grad, right.sum(0).expand(130, -1), atol=1e-4, rtol=1e-4)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        left @ right
    return onednn.call_count


@pytest.mark.parametrize(("capability", "count"), [("AVX512", 3), ("AVX2", 0)])
def test_large_dense_products_go_through_onednn_where_that_is_faster(ranks, capability, count):
    assert ranks(1, compare_products, capability) == [count * ONEDNN]


def test_packed_weights_give_the_product_until_they_change():
    torch.manual_seed(0)
    weight, bias, packed = torch.randn(37, 24), torch.randn(37), products.PackedWeights()
    inputs = [torch.randn(tokens, 24) for tokens in (0, 1, 7, 200)]
    inputs += [torch.randn(5, 48)[:, 24:], torch.randn(2, 3, 24)]  # half of a fused product, and a batch
    for _ in range(2):
        for x in inputs:
            for operands in ((x, weight), (x, weight, bias), (x.bfloat16(), weight.bfloat16())):
                torch.testing.assert_close(packed.linear(*operands), F.linear(*operands))
        weight += 1
        packed.forget()


def test_paged_attention_is_causal_attention_whichever_blocks_hold_it():
    torch.manual_seed(0)
    size, prompts = 8, torch.randn(2, 16, 2, 2, 4)
    # More than a team decode, from two prompts in turn, beside a prompt and a continuation.
    known = [torch.cat([prompts[i % 2], torch.randn(1 + 2 * i, 2, 2, 4)]) for i in range(13)]
    new = torch.tensor([1] * 11 + [len(known[11]), 3])
    query, starts = torch.randn(int(new.sum()), 6, 4), F.pad(new.cumsum(0), (1, 0))

    def paged(numbers):
        keys, values = torch.full((len(numbers), 2, 2, size, 4), torch.nan).unbind(2)
        table = torch.stack([numbers[[i % 2 * 2, i % 2 * 2 + 1, *range(4 + 4 * i, 8 + 4 * i)]] for i in range(13)])
        for blocks, tokens in zip(table, known, strict=True):
            slots = (blocks[:, None] * size + torch.arange(size)).flatten()[: len(tokens)]
            cpu_attn_reshape_and_cache(*tokens.unbind(1), keys, values, slots)
        output, lengths = torch.empty_like(query), torch.tensor([len(tokens) for tokens in known])
        cpu_attention_with_kv_cache(
            query, keys, values, output, starts, lengths, 0.5, True, None, -1, table, 0, {}, None
        )
        return output

    found = paged(torch.arange(60))
    assert torch.equal(found, paged(torch.randperm(60)))
    for asked, answer, tokens in zip(query.split(new.tolist()), found.split(new.tolist()), known, strict=True):
        mask = torch.ones(len(asked), len(tokens), dtype=torch.bool).tril(len(tokens) - len(asked))
        heads_first = (tensor.transpose(0, 1) for tensor in (asked, *tokens.unbind(1)))
        expected = F.scaled_dot_product_attention(*heads_first, mask, scale=0.5, enable_gqa=True)
        torch.testing.assert_close(answer, expected.transpose(0, 1))
