"""`tp data`, and data as `tp validate` sees it."""

import subprocess
import sys

import pytest

from tests.fixtures.models import save_tokenizer

CSV = "Question;Answer;Level\nWhat is 2 + 2?;4;easy\nAnd 3 + 3?;6;hard\n"


@pytest.fixture
def sums(lab):
    (lab.root / "sums.csv").write_text(CSV)
    return lab.root / "sums.csv"


def test_shows_the_format_the_counts_and_the_first_rows(tp, sums):
    code, out, _ = tp("data", "sums.csv", "-n", 1)
    assert code == 0 and "question/answer (2)" in out and "2 read and 0 skipped" in out
    assert "sums.csv:2" in out and "What is 2 + 2?" in out and "And 3" not in out


def test_json_has_every_row(tp, sums):
    printed = tp("data", sums, "--json", "--as", "prompts", "--prompt-template", "Q: {}").json()
    assert printed.keys() == {"format", "rows"} and printed["format"] == "question/answer"
    assert printed["rows"][1:] == [
        {"messages": [{"role": "user", "content": "Q: And 3 + 3?"}], "answer": "6", "extra": {"level": "hard"}}
    ]


def test_a_row_cannot_steer_the_terminal_or_break_the_json(tp, sums):
    sums.write_text('{"prompt": "\\u001b]0;title\\u0007 NaN", "score": NaN}')
    assert "\x1b" not in tp("data", sums).out
    (row,) = tp("data", sums, "--json").json()["rows"]
    assert row["extra"] == {"score": None} and row["messages"][0]["content"] == "\x1b]0;title\x07 NaN"


def test_a_broken_row_prints_only_its_error_unless_it_is_skipped(tp, sums):
    sums.write_text(CSV + "Oops\n")
    code, out, err = tp("data", sums, "--json")
    assert (code, out, err.count("\n")) == (2, "", 1) and "sums.csv:4" in err
    skipping = tp("data", sums, "--json", "--skip-bad-rows")
    assert len(skipping.json()["rows"]) == 2 and "skipped 1 of 3 rows" in skipping.err


@pytest.mark.parametrize(
    "flags",
    [["--encoding", "hex"], ["--last-only"], ["--split", "test"], ["--prompt-template", "x"], ["--as", "pairs"]],
)
def test_flags_that_cannot_work(tp, sums, flags):
    code, out, err = tp("data", sums, *flags)
    assert (code, out, err.count("\n")) == (2, "", 1)


@pytest.mark.slow
def test_with_a_model_it_marks_trained_tokens_and_draws_lengths(tp, sums, tmp_path):
    save_tokenizer(tmp_path / "model")
    out = tp("data", sums, "--model", tmp_path / "model").out
    assert "assistant\n⟦4<|im_end|>⟧" in out and "least 32, median 36" in out and "█" in out
    rows = tp("data", sums, "--model", tmp_path / "model", "--json").json()["rows"]
    assert rows[0]["tokens"] == [{"length": 36, "trained": 2}]


def test_validate_names_the_row_and_the_setting(tp, experiment, sums):
    experiment("data:\n  train:\n    - {data_path: sums.csv, weight: 2}\n    - {data_path: '*.csv', weight: 1}")
    assert tp("validate", "x").code == 0
    sums.write_text(CSV + ";7;easy\n")
    code, _, err = tp("validate", "x")
    assert code == 2 and "config.yaml:3" in err and "sums.csv:4: question is empty" in err


def test_checking_data_and_rewards_imports_nothing_heavy(experiment, sums):
    judge = "{name: judge, options: {base_url: 'http://127.0.0.1:9', model: m}}"
    experiment(f"data: {{train: {{data_path: sums.csv}}}}\nrewards: [math, {judge}]")
    heavy = "{'torch', 'transformers', 'pyarrow', 'datasets', 'openai', 'sympy', 'numpy'}"
    program = f"""
import sys
from tp.cli.main import cli
cli(["validate", "x"], standalone_mode=False)
assert not {heavy} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], check=True)
