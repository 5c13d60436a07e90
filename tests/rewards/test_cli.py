"""`tp score`, and rewards as `tp validate` sees them."""

import pytest

from tests.fixtures.models import save_tokenizer
from tp.lab.resolve import resolve

CSV = "Prompt,Completion,Answer\nA,It is 4,4\nA,010,4\nA,,4\nB,1/2,0.5\n"


@pytest.fixture
def tried(lab):
    (lab.root / "tried.csv").write_text(CSV)
    return lab.root / "tried.csv"


@pytest.mark.slow
def test_json_is_the_list_of_scores(tp, tried):
    assert tp("score", tried, "--reward", "math", "--json").json() == [1, 0, 0, 1]


def test_options_are_typed_by_their_schema(tp, tried):
    assert tp("score", tried, "--reward", "format", "-o", "pattern=010", "--json").json() == [0, 1, 0, 0]
    out = tp("score", tried, "--reward", "length", "-o", "unit=words", "-o", "limit=4").out
    assert "tried.csv:2" in out and "4 rows: mean 0.6875" in out


@pytest.mark.slow
def test_a_model_counts_tokens(tp, tried, tmp_path):
    save_tokenizer(tmp_path / "model")
    scores = tp("score", tried, "--reward", "length", "-o", "limit=10", "--model", tmp_path / "model", "--json").json()
    assert scores == [0.3, 0.7, 1, 0.7]


def test_the_labs_own_code_scores_groups_from_any_folder(tp, lab, tried, monkeypatch):
    (lab.root / "common/rewards/size.py").write_text("def reward(group, by): return [len(group) * by[0]] * len(group)")
    monkeypatch.chdir(lab.root / "experiments")
    assert tp("score", tried, "--reward", "common/rewards/size.py", "-o", "by=[2]", "--json").json() == [6, 6, 6, 2]


def test_errors_are_reported_beside_the_scores(tp, tried):
    tried.write_text("completion,answer\na,a\nb,\n")
    result = tp("score", tried, "--reward", "exact_match", "--json")
    assert result.json() == [1, 0] and "tried.csv:3: exact_match: the row has no answer" in result.err


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        ("completion\na\n", [], "the row has no answer"),
        ("text,answer\na,a\n", [], "tried.csv:2: has no column completion"),
        ("completion,answer\n", [], "has no rows"),
        (CSV, ["-o", "ignore_case"], "KEY=VALUE"),
        (CSV, ["-o", "ignorecase=true"], "did you mean ignore_case?"),
        (CSV, ["--timeout", "nan"], "--timeout"),
    ],
)
def test_bad_input(tp, tried, content, flags, message):
    tried.write_text(content)
    code, out, err = tp("score", tried, "--reward", "exact_match", "--json", *flags)
    assert (code, out) == (2, "") and message in err


def test_options_are_validated_like_any_key(tp, experiment, tried):
    made = experiment(
        """
        rewards:
          - math
          - name: format
            options:
              pattern: 010
        data: {train: {data_path: tried.csv}}
        """
    )
    resolved = resolve(made, None, [])
    assert resolved.config.rewards[1].load(resolved.context)[1] == {"pattern": "010", "full_match": False}
    made.config_file.write_text(made.config_file.read_text().replace("pattern", "patern"))
    code, _, err = tp("validate", "x")
    assert code == 2 and "config.yaml:5" in err and "rewards.1.options.patern" in err and "did you mean pattern" in err


def test_the_summary_leaves_errors_out_and_the_first_has_a_traceback(tp, lab, tried):
    (lab.root / "common/rewards/number.py").write_text("def reward(completion): return int(completion.text)")
    tried.write_text("completion\n4\nx\ny\n2\n")
    _, out, err = tp("score", tried, "--reward", "common/rewards/number.py")
    assert "4 rows: mean 3, least 2, most 4; 2 error(s)" in out
    assert err.count("Traceback") == 1
