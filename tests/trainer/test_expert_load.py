"""The load-balancing losses and the experts' load, in any layout, against transformers and the paper."""

from functools import partial

import pytest
import torch

from tests.fixtures.models import load_model
from tests.support.gradients import tps_gradients, transformers_gradients, worst_error
from tests.support.jobs import run_method, write_rows
from tests.support.parity import batches, in_one_world, weighted_loss

pytestmark = pytest.mark.slow
GROUPS = batches(2)[1]
WEIGHT = 0.5


def router_outputs(model):
    """For each sample and layer, the logits and the choices at the tokens that come before a trained one."""
    found = []
    for name, router in model.named_modules():
        if name.endswith(("mlp.gate", "mlp.router")):
            router.register_forward_hook(lambda _router, _inputs, output: found[-1].append((output[0], output[2])))
    for sample in (sample for group in GROUPS for sample in group):
        found.append([])
        last = max(place for place, is_trained in enumerate(sample.trained) if is_trained)
        model(input_ids=torch.tensor([sample.ids[:last]]), use_cache=False)
    return found


def over_the_step(outputs):
    from transformers.models.gpt_oss.modeling_gpt_oss import load_balancing_loss_func

    layers = tuple(torch.cat([logits for logits, _ in layer]) for layer in zip(*outputs, strict=True))
    return load_balancing_loss_func(layers, layers[0].shape[1], outputs[0][0][1].shape[1])


def within_samples(outputs):
    """Equations 17 to 20 of the report on DeepSeek-V3."""
    total = 0
    for logits, chosen in (layer for sample in outputs for layer in sample):
        experts = logits.shape[1]
        f = experts / chosen.numel() * chosen.flatten().bincount(minlength=experts)
        p = (logits.sigmoid() / logits.sigmoid().sum(-1, keepdim=True)).mean(0)
        total = total + (f * p).sum()
    return total / len(outputs)


@pytest.mark.parametrize(("family", "formula"), [("gpt_oss", over_the_step), ("glm4_moe", within_samples)])
def test_the_loss_its_gradient_and_the_load(ranks, tiny_models, family, formula):
    model = load_model(tiny_models(family))
    main = weighted_loss(model, GROUPS)
    outputs = router_outputs(model)
    balancing = formula(outputs)
    experts = outputs[0][0][0].shape[1]
    layers = [torch.cat([chosen for _, chosen in layer]).flatten() for layer in zip(*outputs, strict=True)]
    counts = torch.stack([chosen.bincount(minlength=experts) for chosen in layers]).float()
    expected = transformers_gradients(model, main + WEIGHT * balancing)
    layouts = [{"ep": 2}, {"pp": 2, "megatron": {"activation_checkpointing": True}}, {"tp": 2}, {"cp": 2}]
    train = partial(tps_gradients, tiny_models(family), GROUPS, step={"load_balancing": WEIGHT})
    for metrics, found in ranks(2, in_one_world, {str(one): partial(train, **one) for one in layouts})[0].values():
        assert metrics["loss"] == pytest.approx(main.item(), rel=1e-5)
        assert metrics["experts/balancing_loss"] == pytest.approx(balancing.item(), rel=1e-5)
        assert metrics["experts/max_load"] == pytest.approx(float((counts.amax(1) / counts.mean(1)).max()))
        assert metrics["experts/unused"] == pytest.approx(float((counts == 0).float().mean()))
        assert worst_error(found, expected) < 1e-4


def test_sft_evens_the_load_out(ranks, tiny_models, tmp_path):
    rows = [{"prompt": f"{a}+{b}?", "completion": f"It is {a + b}."} for a in range(8) for b in range(8)]
    config = {
        "policy": {"model_name": str(tiny_models("gpt_oss")), "train_global_batch_size": 8},
        "data": {"train": write_rows(tmp_path / "rows.jsonl", rows)},
        "sft": {"load_balancing_loss": {"enabled": True, "coefficient": 10}},
        "checkpointing": {"enabled": False},
    }
    config["policy"]["optimizer"] = {"kwargs": {"lr": 1e-3}}
    logged = ranks(1, run_method, "sft", tmp_path / "run", config)[0]
    assert logged[8]["train/experts/balancing_loss"] < logged[1]["train/experts/balancing_loss"]
    assert logged[8]["train/experts/max_load"] >= 1


@pytest.mark.parametrize(
    ("family", "message"), [("qwen3", "has no experts to balance"), ("gemma4_text", "names no weight for this loss")]
)
def test_it_is_refused_where_the_model_has_none(tp, experiment, tiny_models, family, message):
    experiment(method="sft")
    code, _, err = tp("validate", "x", "--model", tiny_models(family), "-s", "sft.load_balancing_loss.enabled=true")
    assert code == 2
    assert message in err
