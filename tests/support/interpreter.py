"""Runs the GPU's branch of the delta rule through Triton's interpreter, beside the CPU's.

``TRITON_INTERPRET=1 python -m tests.support.interpreter``. Triton reads that variable as it is imported.
"""

import builtins
import contextlib
import json
import sys

import torch
import triton.language as tl
from triton.runtime.autotuner import Autotuner

from tp.device import stand_ins
from tp.device.delta_rule import by_fla, by_transformers

LENGTHS = [70, 1, 9]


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


def main():
    without_a_driver()
    torch.manual_seed(0)
    tokens = sum(LENGTHS)
    inputs = [*(torch.randn(tokens, 1, 32) for _ in "qkv"), -torch.rand(tokens, 1), torch.rand(tokens, 1)]
    inputs, upstream = [tensor.requires_grad_() for tensor in inputs], torch.randn(tokens, 1, 32)
    output, kept = with_kept_bytes(by_fla, LENGTHS, *inputs)
    found, expected = (
        [one.detach(), *torch.autograd.grad(one, inputs, upstream)]
        for one in (output, by_transformers(LENGTHS, *inputs))
    )
    errors = [float((ours - theirs).norm() / theirs.norm()) for ours, theirs in zip(found, expected, strict=True)]
    _, pretended = with_kept_bytes(stand_ins.delta_rule, *(tensor.to("meta") for tensor in inputs))
    print(json.dumps({"errors": errors, "kept_by_fla": kept, "kept_by_stand_in": pretended}))


if __name__ == "__main__":
    main()
