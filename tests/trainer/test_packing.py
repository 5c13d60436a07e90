"""Packing and the two attention kernels, with no model."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from tp.device.attention import Tree, block_sparse, tree_by_tree
from tp.trainer.batch import Sample
from tp.trainer.packing import assign, cut_group, pack

CPU = torch.device("cpu")
TREES = [Tree(300, (140, 1, 70)), Tree(5), Tree(130), Tree(20, (2, 100))]


def group(prompt, *lengths):
    return [Sample([7] * prompt + [10 + i] * n, [False] * prompt + [True] * n) for i, n in enumerate(lengths)]


def visible(trees, root=0):
    """[query, key], written out."""
    places = [(-1, 0)] * root + [
        (t, part)
        for t, tree in enumerate(trees)
        for part, n in enumerate((tree.trunk, *tree.branches))
        for _ in range(n)
    ]
    tree, part = torch.tensor(places).T
    return ((tree[:, None] == tree) & ((part[:, None] == part) | (part == 0)) | (tree < 0)).tril()


def last_seen(trees, root, window):
    """Of the keys that each query would see, the last so many."""
    seen = visible(trees, root)
    return seen & (seen.flip(1).cumsum(1).flip(1) <= window)


def test_a_groups_prompt_is_computed_once_and_no_last_token_is():
    (prefix_group,) = cut_group(group(4, 3, 1, 2), 0, 100, share=True)
    row = pack([prefix_group], 1, CPU)
    assert row.ids.tolist() == [7, 7, 7, 7, 10, 10, 12]
    assert row.positions.tolist() == [0, 1, 2, 3, 4, 5, 4]
    assert row.predictors.tolist() == [3, 4, 5, 3, 3, 6]
    assert row.targets[:, 0].tolist() == [10, 10, 10, 11, 12, 12]


def test_what_all_groups_begin_with_is_computed_once():
    groups = [group(9, 2, 2), [Sample([7] * 8 + [1, 2], [True] * 10)], group(8, 3)]
    row = pack([prefix_group for one in groups for prefix_group in cut_group(one, 0, 100, share=True)], 1, CPU)
    assert (row.root, row.trees) == (8, [Tree(1, (1, 1)), Tree(1), Tree(2)])
    assert row.ids.tolist() == [7] * 8 + [7, 10, 11, 1, 10, 10]
    assert row.positions.tolist() == [*range(8), 8, 9, 9, 8, 8, 9]
    assert row.predictors.tolist() == [8, 9, 8, 10, *range(8), 11, 7, 12, 13]


def test_a_group_is_cut_at_the_budget_and_a_longer_sample_is_alone():
    cut = list(cut_group(group(10, 6, 6, 50, 6), 0, 20, share=True))
    assert [(prefix_group.size, len(prefix_group.samples)) for prefix_group in cut] == [(20, 2), (59, 1), (15, 1)]


def test_a_model_that_cannot_share_gets_no_branches():
    row = pack(list(cut_group(group(4, 3, 2), 0, 100, share=False)), 1, CPU)
    assert row.trees == [Tree(6), Tree(5)]


def test_a_branch_that_keeps_a_state_counts_towards_the_budget():
    cut = list(cut_group(group(10, 2, 2, 2, 2), 0, 27, share=True, branch_tokens=4))
    assert [(prefix_group.size, len(prefix_group.samples)) for prefix_group in cut] == [(25, 3), (11, 1)]


def test_nothing_is_shared_where_the_states_would_take_more_than_it_saves():
    (prefix_group,) = cut_group(group(7, 2, 2), 0, 100, share=True, branch_tokens=4)
    assert (prefix_group.shared, prefix_group.size) == (0, 16)
    alike = [Sample([7] * 9 + [other] * 30, [True] * 39) for other in (1, 2)]
    contents = [next(cut_group([sample], 0, 100, share=True, branch_tokens=10)) for sample in alike]
    assert pack(contents, 1, CPU).root == 0


@pytest.mark.parametrize("seed", range(20))
def test_replicas_get_equal_counts_and_like_loads(seed):
    draw = random.Random(seed)
    sizes, replicas = [draw.randint(1, 120) for _ in range(draw.randint(0, 200))], draw.randint(1, 8)
    shares = assign(sizes, 100, replicas, 1)
    assert sorted(i for share in shares for batch in share for i in batch) == list(range(len(sizes)))
    assert len({len(share) for share in shares}) == 1
    assert all(len(batch) == 1 or sum(sizes[i] for i in batch) <= 100 for share in shares for batch in share)
    loads = [sum(sizes[i] for batch in share for i in batch) for share in shares]
    assert max(loads) - min(loads) <= 120


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("kernel", ["cpu", pytest.param("gpu", marks=pytest.mark.slow)])
@pytest.mark.parametrize("root", [0, 256])
def test_a_token_sees_the_root_its_trunk_and_its_own_branch(kernel, root):
    query, key, value = (torch.randn(768 + root, heads, 16) for heads in (4, 2, 2))
    attend = tree_by_tree(TREES, root) if kernel == "cpu" else block_sparse(TREES, CPU, flex_attention, root)
    heads_first = (tensor.transpose(0, 1) for tensor in (query, key, value))
    expected = F.scaled_dot_product_attention(*heads_first, visible(TREES, root), enable_gqa=True).transpose(0, 1)
    torch.testing.assert_close(attend(query, key, value), expected)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("kernel", ["cpu", pytest.param("gpu", marks=pytest.mark.slow)])
def test_a_window_counts_the_tokens_of_a_tokens_own_sample(kernel):
    query, key, value = (torch.randn(1024, heads, 16) for heads in (4, 2, 2))
    attend = tree_by_tree(TREES, 256, 200) if kernel == "cpu" else block_sparse(TREES, CPU, flex_attention, 256, 200)
    heads_first = (tensor.transpose(0, 1) for tensor in (query, key, value))
    expected = F.scaled_dot_product_attention(*heads_first, last_seen(TREES, 256, 200), scale=0.4, enable_gqa=True)
    torch.testing.assert_close(attend(query, key, value, 0.4), expected.transpose(0, 1))


@pytest.mark.parametrize("window", [1, 128, 129, 300])
def test_the_gpus_blocks_cover_a_window_and_the_full_ones_are_full(window):
    seen = {}
    block_sparse(TREES, CPU, lambda query, *_, **options: seen.update(options) or query, 256, window)(
        *torch.zeros(3, 1024, 1, 1)
    )
    mask, blocks = seen["block_mask"], last_seen(TREES, 256, window).view(8, 128, 8, 128)
    assert not (blocks.any(3).any(1) & ~mask.to_dense()[0, 0].bool()).any()
    for row, count in enumerate(mask.full_kv_num_blocks[0, 0]):
        assert blocks[row][:, mask.full_kv_indices[0, 0, row, :count]].all()


def test_the_gpus_block_lists_are_those_of_the_dense_mask():
    seen = {}
    block_sparse(TREES, CPU, lambda query, *_, **options: seen.update(options) or query)(*torch.zeros(3, 768, 1, 1))
    dense = visible(TREES)
    expected = create_block_mask(lambda b, h, q, k: dense[q, k], None, None, 768, 768, CPU)

    def lists(mask, kind):
        counts, indices = (getattr(mask, f"{kind}_{part}")[0, 0].tolist() for part in ("num_blocks", "indices"))
        return [row[:count] for row, count in zip(indices, counts, strict=True)]

    for kind in ("kv", "full_kv", "q", "full_q"):
        assert lists(seen["block_mask"], kind) == lists(expected, kind)
    assert any(lists(expected, "full_kv"))


def compilations(lengths):
    import os

    os.environ.pop("TORCH_COMPILE_DISABLE", None)
    graphs = []
    with torch._dynamo.config.patch(disable=False), torch.no_grad():
        kernel = torch.compile(flex_attention, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
        for length in lengths:
            block_sparse([Tree(100, (length - 100,))], CPU, kernel)(*torch.randn(3, length, 2, 16))
    return len(graphs)


@pytest.mark.slow
def test_the_gpus_kernel_is_traced_twice_for_any_number_of_lengths(ranks):
    assert ranks(1, compilations, [384, 512, 640, 1024, 768, 896]) == [2]


@pytest.mark.parametrize(("head_dim", "needs_options"), [(128, False), (256, False), (512, True)])
def test_the_kernels_blocks_fit_hoppers_shared_memory(monkeypatch, head_dim, needs_options):
    from torch._inductor.template_heuristics.triton import CUDAConfigHeuristic

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    [default] = CUDAConfigHeuristic().get_flex_attn_fwd_configs(head_dim, torch.bfloat16)
    seen = {}
    attend = block_sparse(TREES, CPU, lambda query, *_, **options: seen.update(options) or query)
    attend(*torch.zeros(3, 768, 1, head_dim))

    def fits(stages):
        """A block of queries, and a block of keys and of values for each stage."""
        return 2 * head_dim * (default.block_m + 2 * stages * default.block_n) <= 227 * 1024

    assert fits(default.num_stages) != needs_options
    assert fits((seen["kernel_options"] or {}).get("fwd_num_stages", default.num_stages))
