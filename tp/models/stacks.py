"""A layer's experts as two tensors, which is how they travel to vLLM. Its loader takes long over each tensor.

``NAME.experts.gate_up_proj`` is [experts, 2 × ffn, hidden], each expert's gate above its up, and
``NAME.experts.down_proj`` is [experts, hidden, ffn]. These are transformers' names and shapes for them in memory.
Some models' files hold them so, and gpt-oss has a layout of its own under these names.
"""

import re

from tp.extend.weights import HFTensor, Weight

PROJECTIONS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
"""What each expert has in a stack, in order."""
_MEMBER = re.compile(r"(.+\.experts)\.(\d+)\.((?:gate|up|down)_proj)\.weight")


def stack_of(weight: Weight) -> HFTensor | None:
    """The stack that the weight's sources make up, one after the other, or None where they make up none."""
    first = weight.sources[0]
    if weight.split == "experts" and is_stack(first.name):
        return first
    if weight.split != "experts" or len(first.shape) != 2:
        return None
    layer = first.name.rpartition(".experts.")[0]
    rows, columns = first.shape
    for kind, projections in PROJECTIONS.items():
        name = f"{layer}.experts.{kind}"
        count = len(weight.sources) // len(projections)
        if weight.sources == tuple(HFTensor(member, first.shape) for member in members(name, count)):
            return HFTensor(name, (count, len(projections) * rows, columns))
    return None


def is_stack(name: str) -> bool:
    module, _, kind = name.rpartition(".")
    return module.endswith(".experts") and kind in PROJECTIONS


def place_of(member: str) -> tuple[str, int, int] | None:
    """For one expert's projection: its stack, the expert's number, and the projection's number in the stack."""
    match = _MEMBER.fullmatch(member)
    if not match:
        return None
    module, expert, projection = match.groups()
    kind = next(kind for kind, projections in PROJECTIONS.items() if projection in projections)
    return f"{module}.{kind}", int(expert), PROJECTIONS[kind].index(projection)


def members(name: str, count: int) -> list[str]:
    """The Hugging Face tensors in the stack of that name, which has ``count`` experts."""
    module, _, kind = name.rpartition(".")
    return [f"{module}.{number}.{projection}.weight" for number in range(count) for projection in PROJECTIONS[kind]]
