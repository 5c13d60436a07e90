"""What stays in float32 when the weights are bfloat16, and what a step must not leave behind."""

import gc

import pytest
import torch

from tests.support.jobs import grpo_config, run_method
from tests.support.parity import batches, figures, start_trainer

pytestmark = pytest.mark.slow


def head_error():
    import torch.distributed as dist

    from tp.device import world
    from tp.trainer.logprobs import Vocabulary

    world.start("cpu")
    torch.manual_seed(0)
    hidden, weight, targets = torch.randn(64, 32).bfloat16(), torch.randn(500, 32).bfloat16(), torch.randint(500, (64,))
    found, _ = Vocabulary(range(500), dist.group.WORLD, 0.7, 16).logprobs(hidden, weight, targets[:, None])
    exact = (hidden.double() @ weight.double().T / 0.7).log_softmax(1).gather(1, targets[:, None])
    return float((found - exact).abs().max())


def test_the_trainers_head_does_not_round_its_logits(ranks):
    assert ranks(1, head_error)[0] < 1e-4  # with logits in bfloat16 it is over 0.05


def vllms_outputs(*arguments):
    """For each kind of module, whether any of its values is one that bfloat16 cannot hold."""
    finer = {}

    def note(module, _, output):
        values = output[0] if isinstance(output, tuple) else output
        if (name := type(module).__name__).startswith(("Float32Router", "LogitsProcessor")):
            finer[name[:13]] = bool((values != values.bfloat16().float())[values.isfinite()].any())

    torch.nn.modules.module.register_module_forward_hook(note)
    run_method(*arguments)
    return finer


@pytest.mark.parametrize("lora", [False, True])
def test_vllms_head_and_router_do_not_round_theirs(ranks, tiny_models, tmp_path, lora):
    policy = {"precision": "bfloat16", "lora_cfg": {"enabled": lora}}
    config = grpo_config(tmp_path, tiny_models("qwen3_moe"), policy=policy, grpo={"max_num_steps": 1})
    assert ranks(1, vllms_outputs, "grpo", tmp_path / "run", config) == [{"Float32Router": True, "LogitsProcess": True}]


def test_a_tokens_experts_are_added_in_float32():
    from tp.trainer.experts import _added

    copies = torch.tensor([[256.0], *[[1.0]] * 6]).bfloat16()  # in bfloat16, 256 + 1 is 256
    assert _added(copies, torch.arange(7)[None]).item() == 262


def graphs_after_a_step(folder, **settings):
    trainer = start_trainer(folder, **settings)

    def with_a_graph():
        return {id(one) for one in gc.get_objects() if type(one) is torch.Tensor and one.requires_grad}

    gc.collect()
    before = with_a_graph()
    gc.disable()
    figures(trainer, batches(1))
    return len(with_a_graph() - before)


def test_a_step_keeps_no_activation_of_recomputed_experts_or_between_stages(ranks, tiny_models):
    settings = {"pp": 2, "megatron": {"activation_checkpointing": True}}
    assert ranks(2, graphs_after_a_step, tiny_models("qwen3_moe"), **settings) == [0, 0]
