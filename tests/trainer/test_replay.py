"""Router replay: the trainer on recorded routes, against transformers forced to the same, and real runs."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from tests.fixtures.models import load_model
from tests.methods.test_partial_rollouts import PARTIAL, column, disturbed, uneven_config
from tests.support.episodes import write_environments
from tests.support.gradients import tps_gradients, transformers_gradients, worst_error
from tests.support.jobs import grpo_config, run_method, saved_responses
from tests.support.parity import batches, in_one_world, mine, start_trainer, token_logprobs
from tp.models.shapes import read_shape

pytestmark = pytest.mark.slow
RECOMPUTED = {"activation_checkpointing": True}
REPLAY = {"router_replay": {"enabled": True}}


def with_routes(folder):
    """Random ones. A group's prompt has the same for all, but in the last group. Some tokens have none."""
    shape = read_shape(folder)
    draw = np.random.default_rng(0)

    def routes(tokens):
        chosen = draw.random((tokens, shape.layers, shape.experts.count)).argsort()[..., : shape.experts.active]
        chosen[5::7] = -1
        return chosen.astype(np.int16)

    groups = batches(2)[1]
    for group in groups:
        prompt = routes(group[0].trained.index(True))
        for number, sample in enumerate(group):
            own = routes(len(sample.ids) - 1)
            shared = len(prompt) // 2 if group is groups[-1] else len(prompt)
            own[:shared] = prompt[:shared]
            group[number] = replace(sample, routes=own)
    return groups


def forced(routes, router, _inputs, output):
    logits, _, own = output
    recorded = torch.from_numpy(routes).long()
    recorded = torch.cat([recorded, own[len(recorded) :]])
    chosen = torch.where(recorded < 0, own, recorded)
    scores = (logits.sigmoid() if hasattr(router, "routed_scaling_factor") else logits.softmax(-1)).gather(1, chosen)
    return logits, scores / scores.sum(-1, keepdim=True) * getattr(router, "routed_scaling_factor", 1), chosen


def by_transformers(folder, groups):
    model = load_model(folder)
    routers = {number: layer.mlp.gate for number, layer in enumerate(model.model.layers) if hasattr(layer.mlp, "gate")}
    samples = [sample for group in groups for sample in group]
    total = 0
    for sample in samples:
        hooks = [router.register_forward_hook(partial(forced, sample.routes[:, n])) for n, router in routers.items()]
        total = total - sample.extras["weight"] * token_logprobs(model, sample).sum()
        for hook in hooks:
            hook.remove()
    loss = total / sum(sample.targets for sample in samples)
    return loss.item(), transformers_gradients(model, loss)


@pytest.mark.parametrize("family", ["qwen3_moe", "glm4_moe"])
def test_loss_and_gradients_are_those_of_transformers_on_the_same_routes(ranks, tiny_models, family):
    folder = tiny_models(family)
    groups = with_routes(folder)
    layouts = [{}, {"pp": 2, "megatron": RECOMPUTED}, {"tp": 2, "ep": 2, "megatron": RECOMPUTED}, {"cp": 2}]
    cases = {str(layout): partial(tps_gradients, folder, groups, **layout) for layout in layouts}
    loss, expected = by_transformers(folder, groups)
    for metrics, found in ranks(2, in_one_world, cases)[0].values():
        assert metrics["loss"] == pytest.approx(loss, rel=1e-5)
        assert worst_error(found, expected) < 1e-4
        assert metrics["experts/replay_changed"] > 0.7
        assert metrics["experts/not_replayed"] == pytest.approx(1 / 7, abs=0.03)


def logprobs_by_role(folder):
    trainer = start_trainer(folder, setup={"reference": True}, lora_cfg={"enabled": True})
    groups = mine(with_routes(folder))
    bare = [[replace(one, routes=None) for one in group] for group in groups]
    return [trainer.logprobs(*given)[0][1] for given in ((bare,), (groups, True), (groups,))]


def test_the_old_logprobs_follow_the_routes_and_the_reference_does_not(ranks, tiny_models):
    [(own, reference, replayed)] = ranks(1, logprobs_by_role, tiny_models("qwen3_moe"))
    assert reference == own
    assert replayed != pytest.approx(own, abs=1e-3)


def with_a_noisy_sampler(folder, config):
    """vLLM takes a token's worst experts, with the shares that the trainer would give them."""
    from vllm.model_executor.layers.fused_moe.router.base_router import BaseRouter

    def worst(self, hidden_states, router_logits, *_, **__):
        scores, chosen = router_logits.topk(self.top_k, largest=False)
        return scores.softmax(-1), chosen.int()

    def replace_in(kind):
        kind._compute_routing = worst
        for subclass in kind.__subclasses__():
            replace_in(subclass)

    import vllm.model_executor.layers.fused_moe.router.router_factory  # noqa: F401

    replace_in(BaseRouter)
    return run_method("grpo", folder, config)


@pytest.mark.parametrize("episodes", [False, True])
def test_a_run_follows_a_sampler_that_routes_otherwise(ranks, tiny_models, tmp_path, episodes):
    changes = {"policy": REPLAY | {"max_total_sequence_length": 160}, "grpo": {"max_num_steps": 2}}
    config = grpo_config(tmp_path, tiny_models("qwen3_moe"), **changes)
    if episodes:
        config |= {"environment": {"name": f"{write_environments(tmp_path)}:Echo"}, "data": None, "rewards": []}
    logged = ranks(1, with_a_noisy_sampler, tmp_path / "run", config)[0]
    for step in (1, 2):
        assert logged[step]["train/experts/replay_changed"] > 0.9
        assert logged[step]["train/experts/not_replayed"] == 0
        assert logged[step]["train/logprob_gap"] < 1e-4


def test_routes_go_on_across_a_pause_and_a_checkpoint(ranks, tiny_models, tmp_path):
    config = uneven_config(tmp_path, tiny_models("gpt_oss"), grpo=PARTIAL, policy=REPLAY)
    run = tmp_path / "run"
    assert all(ranks(1, disturbed, "warned", 1, 3, run, config))
    assert any(one.paused and len(one.routes) > len(one.ids) for one in saved_responses(run) if one.ids)
    ranks(1, run_method, "grpo", run, config)
    assert max(column(run, "train/trajectory_age")) > 0
    assert set(column(run, "train/experts/not_replayed")) == {0}
    assert column(run, "train/experts/replay_changed")[0] == 0


def test_it_is_refused_without_experts(tp, experiment, tiny_model):
    experiment(method="grpo")
    code, _, err = tp("validate", "x", "--model", tiny_model, "-s", "policy.router_replay.enabled=true")
    assert code == 2
    assert "has no experts to route to" in err
