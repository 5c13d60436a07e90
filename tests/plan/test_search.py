"""What holds of every plan, for seeded random jobs."""

import random
from dataclasses import replace
from functools import cache

import pytest

from tp.models.adapters import Adapter, adaptable
from tp.models.shapes import shipped_shape
from tp.plan.search import COMFORTABLE, fewest_devices, judge, plan
from tp.plan.workload import GIB, Hardware, Workload
from tp.trainer.config import MegatronConfig

BASES = ["Qwen/Qwen2.5-7B", "Qwen/Qwen3-32B", "meta-llama/Llama-3.1-70B", "Qwen/Qwen3-30B-A3B", "Qwen/Qwen3.5-9B"]


def random_job(draw):
    name, sizes = draw.choice(BASES), {}
    if draw.random() < 0.7:
        kv_heads = draw.choice([1, 2, 3, 4, 8])
        sizes = {
            "num_hidden_layers": draw.randint(1, 61),
            "num_key_value_heads": kv_heads,
            "num_attention_heads": kv_heads * draw.choice([1, 2, 3, 5, 7, 8]),
            "intermediate_size": draw.choice([1000, 4864, 11008, 12288]),
            "num_experts": draw.choice([4, 6, 60]),
            "num_experts_per_tok": 2,
            "mlp_only_layers": draw.choice([[], [], [1, 2]]),
            "full_attention_interval": draw.choice([1, 2]),
        }
    shape = shipped_shape(name, **sizes)
    pins = {"tp": draw.choice([1, 2, 3, 4]), "pp": draw.choice([1, 2, 3]), "recompute": draw.random() < 0.5}
    pins |= {"ep": 2 if shape.experts else 1, "tokens": 3000, "vllm_tp": 1, "sequence_parallel": False}
    length = draw.choice([512, 4096, 32768])
    work = Workload(
        shape=shape,
        length=length,
        samples=draw.choice([2, 64, 512]),
        together=draw.choice([1, 2]),
        reference=draw.random() < 0.5,
        new_tokens=draw.choice([None, length]),
        adapter=Adapter(16, 32, adaptable(shape)) if draw.random() < 0.2 else None,
        pins={name: value for name, value in pins.items() if draw.random() < 0.15},
    )
    node = draw.choice([1, 2, 4, 6, 8])
    devices, memory = node * draw.choice([1, 1, 2, 3, 8]), draw.choice([40, 80, 140]) * GIB
    return work, Hardware(device="cuda", devices=devices, per_node=node, memory=memory, host_memory=100 * GIB)


@cache
def plans():
    draw = random.Random(9)
    found = [one for _ in range(200) if (one := plan(*random_job(draw)))]
    assert len(found) > 150
    assert {one.verdict for one in found} == {"fits", "close", "too large"}
    return found


def refused_by_megatron(cases):
    import torch
    from megatron.core.parallel_state import RankGenerator

    from tp.trainer.config import MegatronConfig
    from tp.trainer.model import megatron_config

    for shape, layout, sequence_parallel, devices in cases:
        try:
            config = megatron_config(shape, layout, torch.bfloat16, MegatronConfig(sequence_parallel=sequence_parallel))
            # As initialize_model_parallel lays out the dense ranks, and those of the experts.
            for tp, ep in ((config.tensor_model_parallel_size, 1), (1, config.expert_model_parallel_size)):
                grid = RankGenerator(tp, ep, devices // (tp * ep * layout.pp), layout.pp, 1, "tp-cp-ep-dp-pp")
                assert grid.world_size == devices
            assert (config.num_moe_experts or 1) % layout.ep == 0  # MoELayer's own check
        except (AssertionError, ValueError):
            yield layout


def refusals(cases):
    return list(refused_by_megatron(cases))


@pytest.mark.slow
def test_megatron_accepts_every_layout_and_every_runner_up(ranks):
    cases = [
        (one.memory_model.work.shape, option.layout, option.choice.sequence_parallel, one.memory_model.hardware.devices)
        for one in plans()
        for option in (one.best, *one.others)
    ]
    assert all(any(getattr(case[1], size) > 2 for case in cases) for size in ("tp", "pp", "ep"))
    impossible = replace(cases[0][1], tp=11)
    assert ranks(1, refusals, [*cases, (cases[0][0], impossible, False, 11 * impossible.pp)]) == [[impossible]]


@pytest.mark.slow
def test_pins_hold_and_the_rest_stays_inside_a_node():
    for one in plans():
        work, hardware, choice = one.memory_model.work, one.memory_model.hardware, one.best.choice
        assert vars(choice).items() >= work.pins.items()
        assert all(hardware.per_node % getattr(choice, size) == 0 for size in {"tp", "vllm_tp"} - work.pins.keys())
        sizes = {"tensor": choice.tp, "pipeline": choice.pp, "expert": choice.ep}
        settings = MegatronConfig(**{f"{kind}_model_parallel_size": size for kind, size in sizes.items()})
        assert not list(settings.faults(work.shape, hardware.devices))


@pytest.mark.slow
def test_the_choice_is_the_cheapest_with_headroom_on_its_fullest_stage():
    for one in plans():
        memory_model, best = one.memory_model, one.best
        fitting = [other for other in one.others if judge(other, memory_model.hardware) == "fits"]
        assert all(one.verdict == "fits" and best.seconds <= other.seconds for other in fitting)
        stages = [memory_model.counts.stage(best.layout, number) for number in range(best.layout.pp)]
        phases = [parts for stage in stages for parts in memory_model.phases(best.choice, best.layout, stage).values()]
        assert max(sum(parts.values()) for parts in phases) == pytest.approx(best.peak)
        assert one.verdict != "fits" or best.peak <= COMFORTABLE * memory_model.hardware.memory


@pytest.mark.parametrize("name", BASES)
def test_the_smallest_profile_fits_and_the_one_below_does_not(name):
    work = Workload(shape=shipped_shape(name), length=4096, new_tokens=4096)

    def cards(count):
        return Hardware(device="cuda", devices=count, per_node=min(count, 8), memory=80 * GIB)

    count = fewest_devices(work, cards(1), 8)
    assert plan(work, cards(count)).verdict == "fits"
    assert plan(work, cards(count - 8 if count > 8 else count // 2)).verdict != "fits"


@pytest.mark.parametrize(("length", "takes_cp"), [(8192, False), (131072, True)])
def test_context_parallelism_is_taken_where_it_beats_recomputation(length, takes_cp):
    hardware = Hardware(device="cuda", devices=32, per_node=8, memory=140 * GIB)
    work = Workload(shape=shipped_shape("Qwen/Qwen3-32B"), length=length)
    best, without = (plan(replace(work, pins=pins), hardware).best for pins in ({}, {"cp": 1}))
    assert (best.choice.cp > 1, best.choice.recompute) == (takes_cp, False)
    assert (without.choice.recompute, best.seconds < without.seconds) == (takes_cp, takes_cp)
