"""Samples as lists and as arrays, on their way to a loss."""

from array import array

import numpy as np
import pytest
import torch

from tp.trainer.batch import Batch, Sample, as_arrays
from tp.trainer.packing import common_length, cut_group, pack

KINDS = {
    "list": lambda code, values: values,
    "tuple": lambda code, values: tuple(values),
    "array": array,
    "numpy": lambda code, values: np.array(values),
}


def pair(kind):
    make = KINDS[kind]
    first = {"sampled": make("f", [0.5, 1.5]), "turn": make("i", [1, 2]), "age": 3}
    second = {"sampled": make("f", [2.5]), "turn": make("i", [7]), "age": np.float32(4)}
    return [
        Sample(make("i", [5, 6, 7, 8, 9, 1]), make("B", [True, False, True, False, True, False]), first),
        Sample(make("i", [5, 6, 150_000]), make("B", [False, False, True]), second),
    ]


def batch_of(samples):
    lengths = torch.tensor([sample.targets for sample in samples])
    return Batch(torch.zeros(int(lengths.sum())), torch.zeros(int(lengths.sum())), lengths, samples)


@pytest.mark.parametrize("convert", [lambda sample: sample, as_arrays], ids=["as given", "as sent"])
@pytest.mark.parametrize("kind", KINDS)
def test_any_kind_of_sequence_gives_the_same_row_and_extras(kind, convert):
    samples = [convert(sample) for sample in pair(kind)]
    row = pack(list(cut_group(samples, 0, 100, share=True)), 1, torch.device("cpu"))
    assert row.ids.tolist() == [5, 6, 7, 8]
    assert row.predictors.tolist() == [1, 3, 1]
    assert row.targets[:, 0].tolist() == [7, 9, 150_000]
    batch = batch_of(row.samples)
    assert batch["sampled"].tolist() == [0.5, 1.5, 2.5]
    assert batch["turn"].tolist() == [1, 2, 7]
    assert batch["age"].tolist() == [3, 3, 4]
    assert batch["age"].dtype == torch.float32


def test_an_extra_of_the_wrong_length_is_named():
    with pytest.raises(ValueError, match="the extra 'old' has 1 values in a sample with 2 trained tokens"):
        batch_of([Sample([1, 2, 3], [False, True, True], {"old": [0.5]})])["old"]


@pytest.mark.parametrize(
    ("rows", "length"),
    [([], 0), ([[1, 2]], 2), ([[], [1]], 0), ([[1, 2, 3], [1, 2]], 2), ([(1, 2, 3), (1, 2, 4), (1, 5, 3)], 1)],
)
def test_the_common_length_ends_at_a_difference_or_with_the_shortest(rows, length):
    assert common_length(rows) == length


def sent_to_a_replica_of_three():
    from tp.device import world
    from tp.trainer.balancing import BatchBalancer
    from tp.trainer.packing import PrefixGroup

    world.start("cpu")
    pickled = []
    PrefixGroup.__getstate__ = lambda self: pickled.append(self) or vars(self)
    groups = [pair("list")] if world.rank() == 0 else []
    replica_batch = BatchBalancer([[0, 1, 2]], 100, 1, share=True).balance(groups, whole_groups=True)
    sample = replica_batch.micro_batches[0][0].samples[0]
    return {
        "pickled": len(pickled),
        "types": [str(values.dtype) for values in (sample.ids, sample.trained, sample.extras["sampled"])],
        "given": groups,
        "returned": replica_batch.send_back(np.array([0.25, 0.5, 0.75]) if world.rank() == 2 else None),
    }


@pytest.mark.slow
def test_a_replicas_samples_travel_as_arrays_and_are_pickled_once(ranks):
    found = ranks(3, sent_to_a_replica_of_three)
    assert [one["pickled"] for one in found] == [1, 0, 0]
    assert [one["types"] for one in found] == [["int32", "bool", "float32"]] * 3
    assert found[0]["given"] == [pair("list")]
    assert {place: own.tolist() for place, own in found[0]["returned"].items()} == {(0, 0): [0.25, 0.5], (0, 1): [0.75]}
