import pytest
import tp_gemma

import tp

PUBLISHED = {
    "model_type": "gemma3_text",
    "hidden_size": 1152,
    "intermediate_size": 6912,
    "num_hidden_layers": 26,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "sliding_window": 512,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}


def test_the_plugin_keeps_the_contract():
    tp.check_plugin(tp_gemma)


def test_every_sixth_layer_is_global_and_only_those_are_scaled():
    blocks = [spec.self_attention for spec in tp_gemma.shape(PUBLISHED).layer_specs]
    assert [number for number, block in enumerate(blocks) if block.window is None] == [5, 11, 17, 23]
    assert blocks[0].rotary.parameters == {"rope_type": "default", "rope_theta": 1e4}
    assert blocks[5].rotary.parameters == {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0}


def test_soft_capping_is_refused():
    with pytest.raises(tp.InputError, match="final_logit_softcapping"):
        tp_gemma.shape(PUBLISHED | {"final_logit_softcapping": 30.0})
