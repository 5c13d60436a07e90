"""The shrunken model, layout and settings."""

import json

import pytest

from tests.fixtures.shards import VISION
from tp.lab.resolve import resolve
from tp.models.shapes import read_shape
from tp.models.shards import weight_map
from tp.plan.choice import Choice
from tp.plan.parameters import ParameterCount
from tp.rehearse.miniature import save_small_model, small_choice, small_config


def assert_loadable(real, folder):
    from tp.trainer.stored import Safetensors

    save_small_model(real, folder)
    was, shape, stored = read_shape(real), read_shape(folder), Safetensors(folder).shapes()
    assert all(stored[source.name] == source.shape for weight in weight_map(shape) for source in weight.sources)
    assert (shape.family, shape.vocab, shape.tied) == (was.family, was.vocab, was.tied)
    assert ParameterCount(shape).parameters - 2 * shape.vocab * shape.hidden < 400_000
    assert 2 in shape.tensor_parallel_sizes
    assert not shape.is_recurrent or [spec.self_attention.is_recurrent for spec in shape.layer_specs] == [True, False]
    rotary = shape.attention.rotary
    assert len(rotary.axes) in (0, int(rotary.head_dim * rotary.parameters.get("partial_rotary_factor", 1)) // 2)


@pytest.mark.slow
@pytest.mark.field
def test_real_configs_shrink(field_data, tmp_path):
    for real in field_data.glob("*model-configs/*"):
        assert_loadable(real, tmp_path / real.name)
        (tmp_path / real.name / "model.safetensors").unlink()


@pytest.mark.slow
@pytest.mark.parametrize("architecture", VISION)
def test_a_vision_model_keeps_its_processor(vision_models, tmp_path, architecture):
    assert_loadable(vision_models(architecture), tmp_path / "small")
    assert any((tmp_path / "small").glob("*processor_config.json"))
    tower = json.loads((tmp_path / "small/config.json").read_text())["vision_config"]
    assert tower["depth"] == 1 and tower.get("deepstack_visual_indexes") in (None, [], [0])


def test_the_layout_keeps_one_kind_of_split():
    planned = Choice(tp=4, pp=2, vllm_tp=8, recompute=True, tokens=16384)
    assert small_choice(planned, 2) == Choice(tp=2, vllm_tp=2, recompute=True)
    assert small_choice(Choice(pp=4), 2) == Choice(pp=2)
    assert small_choice(Choice(), 1) == Choice()


def test_only_sizes_change(experiment, tmp_path):
    made = experiment("""
        grpo: {overlong_filtering: true, seed: 7}
        policy:
          max_total_sequence_length: 9000
          train_global_batch_size: 128
          megatron_cfg: {pipeline_model_parallel_size: 4, num_layers_in_last_pipeline_stage: 4}
        checkpointing: {enabled: false}
    """)
    real = resolve(made).config
    small = small_config(real, tmp_path, Choice(pp=2))
    assert (small.policy.model_name, small.policy.tokenizer.name) == (str(tmp_path), real.policy.model_name)
    assert small.policy.megatron_cfg.layout(2).stage_layers(2) == [1, 1]
    assert (small.grpo.max_num_steps, small.requirements().samples, small.policy.train_global_batch_size) == (2, 4, 2)
    assert (small.checkpointing.enabled, small.grpo.overlong_filtering) == (True, False)
    assert (small.grpo.seed, small.policy.max_total_sequence_length) == (7, 9000)
    assert (small.data, small.rewards, small.loss_fn) == (real.data, real.rewards, real.loss_fn)
