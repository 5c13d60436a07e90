"""Which ranks get CUDA_DEVICE_MAX_CONNECTIONS=1."""

import os

import pynvml
import pytest

from tp.cluster.gpus import Gpu
from tp.lab.resolve import resolve
from tp.node import kernel_order
from tp.plan.choice import Choice, resolve_auto

NAME = "CUDA_DEVICE_MAX_CONNECTIONS"


@pytest.mark.parametrize(
    ("method", "choice", "major", "own", "expected"),
    [
        ("grpo", Choice(tp=2), 9, {}, "1"),
        ("reinforce", Choice(tp=2), 8, {}, "1"),
        ("grpo", Choice(tp=2), 9, {NAME: "32"}, "32"),
        ("grpo", Choice(tp=2), 10, {}, None),
        ("grpo", Choice(ep=8, vllm_tp=2), 9, {}, None),
        ("grpo", None, 9, {}, None),
        ("custom", None, 9, {}, None),
    ],
)
def test_only_tensor_parallelism_before_blackwell_sets_it(
    experiment, monkeypatch, method, choice, major, own, expected
):
    config = resolve(experiment(method=method)).config
    monkeypatch.setattr(kernel_order, "visible_gpus", lambda: [Gpu("a card", 80, None)])
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCudaComputeCapability", lambda _: (major, 0))
    monkeypatch.setattr(os, "environ", dict(own))
    kernel_order.order_kernels(resolve_auto(config, choice) if choice else config)
    assert os.environ.get(NAME) == expected
