"""How often a micro-batch makes the host wait for a GPU, counted on the meta device."""

import pytest
import torch

from tests.plan.test_verify import planned
from tp.rehearse.full_size.spec import VerifySpec
from tp.trainer.batch import Loss, Sample

pytestmark = pytest.mark.slow
LAYERS = 4


def make_tensors_on_the_host():
    """As torch does for a GPU, before it copies them there. The recorder then sees that copy."""
    plain = torch.tensor
    torch.tensor = lambda *values, device=None, **options: plain(*values, **options).to(device=device)


def syncs_of_a_micro_batch(spec):
    """What a second micro-batch adds to a step."""
    from tp.device import meta
    from tp.rehearse.full_size.rank import _NoWeights
    from tp.trainer.trainer import Setup, Trainer

    make_tensors_on_the_host()
    device = meta.start(0, spec.layout.tp * spec.layout.dp)
    loss = Loss(lambda batch: (batch.mean(batch["advantage"] * batch.logprobs), {}), per="group")
    group = [Sample([1] * 400 + [i] * 200, [False] * 400 + [True] * 200, {"advantage": 1.0}) for i in (2, 3)]
    steps = []
    with meta.Recorder() as recorder:
        trainer = Trainer(Setup(policy=spec.policy, shape=spec.shape, weights=_NoWeights(spec.shape), device=device))
        for micro_batches in (1, 1, 2):  # the first step may set things up
            before = recorder.host_syncs
            trainer.step([group] * micro_batches * spec.layout.dp, loss)
            steps.append(recorder.host_syncs - before)
    return steps[2] - steps[1]


@pytest.mark.parametrize(
    ("model", "settings", "expected"),
    [
        ("Qwen/Qwen3.5-9B", {"tp": 2}, 0),
        ("Qwen/Qwen3-30B-A3B", {"tp": 1, "ep": 1}, 0),
        ("Qwen/Qwen3-30B-A3B", {"tp": 2, "ep": 2}, LAYERS),
        ("Qwen/Qwen3-30B-A3B", {"tp": 1, "ep": 2, "recompute": True}, LAYERS),
    ],
    ids=["linear attention", "local experts", "expert parallelism", "recomputed"],
)
def test_only_expert_parallelism_waits_and_that_once_a_layer(ranks, model, settings, expected):
    spec = VerifySpec.of(planned(model, LAYERS, 2, 1024, settings | {"pp": 1}))
    assert ranks(1, syncs_of_a_micro_batch, spec) == [expected]


def counted_waits():
    from tp.device import meta
    from tp.device.kernels import to_device

    make_tensors_on_the_host()
    device = torch.device("meta")
    actions = {
        "item": lambda: torch.empty((), device=device).item(),
        "to": lambda: torch.zeros(2).to(device),
        "copy_": lambda: torch.empty(2, device=device).copy_(torch.zeros(2)),
        "tensor": lambda: torch.tensor([1, 2], device=device),
        "to_device": lambda: to_device([1, 2], device),
    }
    counts = {}
    for name, action in actions.items():
        with meta.Recorder() as recorder:
            action()
        counts[name] = recorder.host_syncs
    return counts


def test_the_recorder_counts_reads_and_blocking_copies(ranks):
    assert ranks(1, counted_waits) == [{"item": 1, "to": 1, "copy_": 1, "tensor": 1, "to_device": 0}]
