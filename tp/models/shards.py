"""Which part of each Hugging Face tensor a rank holds. Plain arithmetic, shared by the planner and the trainer.

Every tensor is seen as a matrix: its first axis is the rows, and all others together are the columns.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod

from tp.extend.family import ModelShape
from tp.extend.weights import HFTensor, Weight
from tp.models.layout import Layout

SCALAR_HEAD = "score.weight"
"""As transformers names it in its models for classification."""


@dataclass(frozen=True)
class Piece:
    """A rectangle of a source, and where it starts in the rank's parameter when that is laid flat."""

    source: HFTensor
    rows: range
    columns: range
    start: int

    @property
    def stop(self) -> int:
        return self.start + len(self.rows) * len(self.columns)

    @property
    def index(self) -> tuple[slice, slice]:
        return slice(self.rows.start, self.rows.stop), slice(self.columns.start, self.columns.stop)

    def within(self, start: int, stop: int) -> Iterator["Piece"]:
        """What lies in a flat range, such as the optimizer's share: part of a row, whole rows, part of a row."""
        width = len(self.columns)
        at = max(start, self.start)
        end = min(stop, self.stop)
        while at < end:
            row, column = divmod(at - self.start, width)
            height = max(1, (end - at) // width if column == 0 else 1)
            rows = self.rows[row : row + height]
            columns = self.columns[column : column + end - at]
            yield replace(self, rows=rows, columns=columns, start=at - start)
            at += len(rows) * len(columns)


def matrix(source: HFTensor) -> tuple[int, int]:
    return source.shape[0], prod(source.shape[1:])


def weight_map(model: ModelShape) -> list[Weight]:
    """Every weight, in the order of the model. Loading, weight updates and checkpoints all follow it."""
    embedding, *last = weights_outside_layers(model)
    by_kind = [list(spec.weights()) for spec in model.kinds]
    in_layers = [
        replace(_under(f"{model.prefix}layers.{number}.", weight), layer=number)
        for number, kind in enumerate(model.kind_of_layer)
        for weight in by_kind[kind]
    ]
    return [embedding, *in_layers, *last]


def weights_outside_layers(model: ModelShape) -> list[Weight]:
    """The embedding, the final norm and any head."""
    table = HFTensor(f"{model.prefix}embed_tokens.weight", (model.vocab, model.hidden))
    weights = [Weight("embedding.word_embeddings.weight", (table,), "vocabulary")]
    for weight in model.final_norm.weights():
        weights.append(replace(_under(model.prefix, weight), megatron=f"decoder.final_layernorm.{weight.megatron}"))
    if model.head == "scalar":
        weights.append(Weight("scalar_head", (HFTensor(SCALAR_HEAD, (1, model.hidden)),)))
    elif not model.tied:
        weights.append(Weight("output_layer.weight", (replace(table, name="lm_head.weight"),), "vocabulary"))
    return weights


def _under(prefix: str, weight: Weight) -> Weight:
    return replace(weight, sources=tuple(replace(source, name=prefix + source.name) for source in weight.sources))


def parts(weight: Weight, layout: Layout) -> int:
    """Into how many different shards the weight is cut."""
    return {"whole": 1, "experts": layout.ep}.get(weight.split, layout.tp)


def stage(weight: Weight, model: ModelShape, layout: Layout) -> tuple[int, str]:
    """The pipeline stage that holds the weight, and the parameter's name there."""
    if weight.layer is None:
        return (0 if weight.megatron.startswith("embedding.") else layout.pp - 1), weight.megatron
    layer = weight.layer
    for number, count in enumerate(layout.stage_layers(model.layers)):
        if layer < count:
            return number, f"decoder.layers.{layer}.{weight.megatron}"
        layer -= count
    raise ValueError(f"{layout} has no stage for layer {weight.layer}")


def shard_shape(weight: Weight, count: int) -> tuple[int, int]:
    """The rows and columns of each of ``count`` shards, padding included."""
    rows = sum(source.shape[0] for source in weight.sources)
    columns = matrix(weight.sources[0])[1]
    return (rows, columns // count) if weight.split == "columns" else (-(-rows // count), columns)


def pieces(weight: Weight, number: int, count: int) -> list[Piece]:
    """What shard ``number`` of ``count`` holds. Rows that no piece covers are padding."""
    height, width = shard_shape(weight, count)
    if weight.split == "columns":
        return [Piece(weight.sources[0], range(height), range(number * width, (number + 1) * width), 0)]
    groups = {"rows": count, "qkv": weight.kv_heads}.get(weight.split, 1)
    whole: list[Piece] = []  # all shards, one after the other
    for group in range(groups):
        for source in weight.sources:
            first = 0
            for rows in source.sections or source.shape[:1]:
                taken = range(first + group * rows // groups, first + (group + 1) * rows // groups)
                whole.append(Piece(source, taken, range(width), whole[-1].stop if whole else 0))
                first += rows
    size = height * width
    return [part for piece in whole for part in piece.within(number * size, (number + 1) * size)]


def pieces_by_source(weight: Weight, count: int) -> dict[HFTensor, list[tuple[int, Piece]]]:
    """For each source but padding, its pieces in the order in which they join, each with its shard's number."""
    found: dict[HFTensor, list[tuple[int, Piece]]] = {source: [] for source in weight.sources if source.name}
    numbered = [(number, piece) for number in range(count) for piece in pieces(weight, number, count)]
    for number, piece in sorted(numbered, key=lambda entry: (entry[1].rows.start, entry[1].columns.start)):
        if piece.source.name:
            found[piece.source].append((number, piece))
    return found
