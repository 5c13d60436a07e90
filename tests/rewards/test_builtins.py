"""The math, exact match, format and length rewards."""

import json
from concurrent.futures import ThreadPoolExecutor
from pkgutil import resolve_name

import pytest

from tp import Completion
from tp.errors import InputError
from tp.rewards.config import RewardConfig, ScoringConfig
from tp.rewards.scorer import Scorer


@pytest.fixture
def reward(here):
    """Calls a reward in this process, with its options' defaults."""

    def call(name, completion, **options):
        found, arguments = RewardConfig(name=name, options=options).load(here)
        return resolve_name(found.function)(completion, **arguments)

    return call


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("12 + 13 = 25", "25"),
        ("12 + 13 = 25!", "25"),
        ("The sum of 12 and 13 is **25**.", "25"),
        ("It is -5", "-5"),
        ("18", "9 * 2 = <<9*2=18>>18 each day\n#### 18"),
        ("The answer is 3, no:\n#### 1,000", "1000"),
        ("It costs $4.00 + $2.00 = $6.00\nA: 6", "6"),
        ("<answer>7</answer> is below 8", "7"),
        (r"<think>\boxed{3}</think>So 4.", "4"),
        (r"So $\boxed{2\sqrt3}$, as 2 is even.", r"2\sqrt{3}"),
        (r"\boxed{x^2+1}", "1+x^2"),
        (r"\boxed{2^{10}}", "1024"),
        (r"\boxed{(1,2)}", "(1, 2)"),
        (r"\boxed{\text{Paris}}", "paris"),
        ("0.5", r"\frac{1}{2}"),
        ("1 000", "1e3"),
        ("25", "２５.0"),
    ],
)
def test_math_accepts(reward, text, answer):
    assert reward("math", Completion(text, answer=answer))


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("12 + 13 = 26", "25"),
        ("", "25"),
        ("24 25 26", "25"),
        ("-5", "5"),
        ("2", r"2\sqrt{3}"),
        ("9", "9 * 2 = 18\n#### 18"),
        ("<think>It may be 25", "25"),
        (r"\boxed{pairs}", "Paris"),
        # The question, repeated:
        ("12 + 13", "25"),
        ("What is 12 + 13?", "25"),
        (r"\boxed{13 + 12}", "25"),
        (r"\boxed{12 13}", "25"),
        (r"The answer is $5 \times 5$.", "25"),
    ],
)
def test_math_refuses(reward, text, answer):
    assert not reward("math", Completion(text, answer=answer))


@pytest.mark.parametrize("name", ["math", "exact_match"])
def test_a_missing_reference_is_an_error_and_not_a_wrong_answer(reward, name):
    with pytest.raises(InputError, match="the row has no answer"):
        reward(name, Completion("25"))


@pytest.mark.slow
def test_math_scores_from_any_thread_and_survives_a_tower_of_powers(here):
    def score():
        texts = ["25", r"\boxed{9^{9^{9^{9}}}}", "26", "It is 25."]
        with Scorer([RewardConfig(name="math")], ScoringConfig(num_workers=1, timeout_seconds=3), here) as scorer:
            return scorer.score([[Completion(text, answer="25") for text in texts]])[0]

    with ThreadPoolExecutor(1) as thread:
        scores = thread.submit(score).result()
    assert [score.total for score in scores] == [1, 0, 0, 1]
    assert [score.error for score in scores] == [None, "math: no result within 3 s", None, None]


@pytest.mark.slow
@pytest.mark.field
def test_math_agrees_with_published_labels(reward, field_data):
    rows = [json.loads(line) for line in (field_data / "gsm8k/graded_solutions.jsonl").read_text().splitlines()]
    agreed = [
        reward("math", Completion(graded["solution"], answer=row["ground_truth"])) == graded["is_correct"]
        for row in rows
        for graded in row.values()
        if isinstance(graded, dict)
    ]
    assert len(agreed) == 1200 and sum(agreed) >= 0.99 * 1200


@pytest.mark.parametrize(
    ("text", "answer", "options", "expected"),
    [
        (" New\u00a0York\n", "New York", {}, 1),
        ("cafe\u0301", "café", {}, 1),
        ("<think>Rome?</think> Paris", "Paris", {}, 1),
        ("paris", "Paris", {}, 0),
        ("paris", "Paris", {"ignore_case": True}, 1),
        ("Paris.", "Paris", {}, 0),
        ("Paris.", "Paris", {"ignore_punctuation": True}, 1),
        ("-1.5", "15", {"ignore_punctuation": True}, 0),
        ("Answer: A. No, Answer: B", "B", {"pattern": r"Answer: (\w)"}, 1),
        ("Answer: B", "So, Answer: B", {"pattern": r"Answer: (\w)"}, 1),
        ("B", "B", {"pattern": r"Answer: (\w)"}, 0),
    ],
)
def test_exact_match(reward, text, answer, options, expected):
    assert reward("exact_match", Completion(text, answer=answer), **options) == expected


def test_format(reward):
    assert reward("format", Completion("<think>a\nb</think>\n4"))
    assert not reward("format", Completion("<think>a</think> "))
    assert not reward("format", Completion("<think>a</think></think>"))
    assert reward("format", Completion("It is 4"), pattern=r"\d+")
    assert not reward("format", Completion("It is 4"), pattern=r"\d+", full_match=True)
    assert reward("format", Completion(" 4\n"), pattern=r"\d+", full_match=True)


def test_length(reward):
    scores = [reward("length", Completion("", tokens=n), target=10, limit=20) for n in (0, 10, 15, 20, 99)]
    assert scores == [1, 1, 0.5, 0, 0]
    assert [reward("length", Completion("", tokens=n), target=5, limit=5) for n in (5, 6)] == [1, 0]
    assert reward("length", Completion("", tokens=1, truncated=True)) == 0
    assert reward("length", Completion("a b c"), limit=4, unit="words") == 0.25
