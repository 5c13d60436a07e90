"""Runs the GPU's branch of the delta rule through Triton's interpreter, beside the CPU's.

``TRITON_INTERPRET=1 python -m tests.support.interpreter``. Triton reads that variable as it is imported.
"""

import builtins
import contextlib
import json
import sys
from functools import partial

import torch
import triton.language as tl
from triton.runtime.autotuner import Autotuner

from tp.device.attention import Tree
from tp.device.delta_rule import by_fla, by_transformers, delta_rule
from tp.device.levels import levels_of

ROWS = {"plain": ([Tree(70), Tree(1), Tree(9)], 0), "shared": ([Tree(3), Tree(2, (66, 1))], 5)}
"""Trees and the root's length."""


class Index(int):
    """Compiled, a loop's index is a tensor. Interpreted, it is an int, which has no ``to``."""

    def to(self, dtype):
        return tl.full((), int(self), dtype)


def without_a_driver():
    run = Autotuner.run

    def first_config(self, *args, **kwargs):
        self.configs = self.configs[:1]
        return run(self, *args, **kwargs)

    Autotuner.run = first_config
    torch.cpu.device = lambda *_: contextlib.nullcontext()
    import fla.ops.gated_delta_rule  # noqa: F401

    for name, module in list(sys.modules.items()):
        if name.startswith("fla.ops."):
            module.range = lambda *bounds: map(Index, builtins.range(*bounds))


def with_kept_bytes(function, *inputs):
    kept = {}

    def note(tensor):
        kept[tensor.untyped_storage()._cdata] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        return function(*inputs), sum(kept.values())


def compare(trees, root):
    tokens = root + sum(tree.size for tree in trees)
    # A slow decay, so that a run's first state still counts at its end.
    inputs = [*(torch.randn(tokens, 1, 32) for _ in "qkv"), -torch.rand(tokens, 1) / 10, torch.rand(tokens, 1)]
    inputs, upstream = [tensor.requires_grad_() for tensor in inputs], torch.randn(tokens, 1, 32)
    levels = levels_of(trees, root, torch.device("cpu")).levels
    output, kept = with_kept_bytes(partial(delta_rule, levels, kernel=by_fla), *inputs)
    found, expected = (
        [one.detach(), *torch.autograd.grad(one, inputs, upstream)]
        for one in (output, delta_rule(levels, *inputs, kernel=by_transformers))
    )
    errors = [float((ours - theirs).norm() / theirs.norm()) for ours, theirs in zip(found, expected, strict=True)]
    on_meta = levels_of(trees, root, torch.device("meta")).levels
    _, pretended = with_kept_bytes(partial(delta_rule, on_meta), *(tensor.to("meta") for tensor in inputs))
    return {"errors": errors, "kept_by_fla": kept, "kept_by_stand_in": pretended}


def main():
    without_a_driver()
    torch.manual_seed(0)
    print(json.dumps({name: compare(*row) for name, row in ROWS.items()}))


if __name__ == "__main__":
    main()
