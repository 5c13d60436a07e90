"""What needs no job. tests/plugins/ in tp's repository runs it on real Ray, against verl's real config."""

import json

import tp_verl
from tp_verl.data import files_for_verl

import tp


def test_it_keeps_the_contract():
    tp.check_plugin(tp_verl)


def test_other_rows_are_converted_and_verls_own_are_handed_over(tmp_path):
    context, converted = tp.Context(tmp_path, tmp_path), tmp_path / "converted.jsonl"
    (tmp_path / "rows.csv").write_text('question,answer,level\nHow many?,"Count. #### 1,200",easy\n')
    assert files_for_verl("rows.csv", context, "openai/gsm8k", converted) == [str(converted)]
    assert json.loads(converted.read_text()) == {
        "prompt": [{"role": "user", "content": "How many?"}],
        "data_source": "openai/gsm8k",
        "reward_model": {"style": "rule", "ground_truth": "1200"},
        "extra_info": {"level": "easy", "index": 0},
    }
    assert files_for_verl("converted.jsonl", context, "other", tmp_path / "again.jsonl") == [str(converted)]
