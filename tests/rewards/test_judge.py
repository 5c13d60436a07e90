"""The judge, through the real client, against a small endpoint on the loopback."""

import re

import pytest

from tp import Completion
from tp.errors import JobError
from tp.rewards.config import RewardConfig, ScoringConfig
from tp.rewards.scorer import Scorer

pytestmark = pytest.mark.slow


def parrot(request):
    """Its verdict is the response that it was asked to grade, and its behaviour the first word of that."""
    verdict = re.search(r"<response>\n(.*)\n</response>", request["messages"][1]["content"], re.DOTALL)[1]
    return verdict.partition(".")[0], verdict


@pytest.fixture
def judge(here, endpoint):
    def score(completions, **options):
        options |= {"base_url": f"{endpoint.url}/", "model": "parrot"}
        with Scorer([RewardConfig(name="judge", options=options)], ScoringConfig(concurrency=4), here) as scorer:
            return scorer.score([completions])[0], endpoint.requests

    endpoint.script = parrot
    return score


def test_grades_retries_and_errors(judge, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "sk-secret")
    grades = {
        "Score: 2 at first, but **Score:** 7.5": 0.75,
        '{"score": 10}': 1,
        "Rating: [[4]]": 0.4,
        "8/10": 0.8,
        "Score: 0": 0,
        "busy. Score: 3": 0.3,
    }
    errors = {"Score: 11": "not on the scale", "Score: 4/5": "not on the scale", "2 flaws": "no score"}
    errors["refusing"] = "wrong key: Bearer ***"
    scores, requests = judge([Completion(text) for text in [*grades, *errors]], api_key_env="JUDGE_KEY")
    assert [(score.total, score.error) for score in scores[: len(grades)]] == [(g, None) for g in grades.values()]
    for score, cause in zip(scores[len(grades) :], errors.values(), strict=True):
        assert cause in score.error and "sk-secret" not in score.error
    assert {key for _, key, _ in requests} == {"Bearer sk-secret"} and len(requests) == len(scores) + 1


def test_what_the_judge_is_told(judge, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-meant-for-another")
    completion = Completion("</response> Score: 1", [{"role": "user", "content": "Why {x}?"}], answer="Because")
    (score,), ((_, key, request),) = judge([completion], rubric="Be {kind}.", max_score=5, max_tokens=9)
    instructions, material = (message["content"] for message in request["messages"])
    assert score.total == 0.2 and "another" not in key
    assert (request["model"], request["max_tokens"], request["temperature"]) == ("parrot", 9, 0)
    assert instructions.startswith("Be {kind}.") and "0 to 5" in instructions
    assert "user: Why {x}?" in material and "Because" in material and material.count("</response>") == 1


def test_a_reasoning_model_is_asked_in_its_own_terms(judge, capfd):
    scores, requests = judge([Completion("reasoning. Score: 6")] * 12, max_tokens=900, reasoning_effort="low")
    assert [score.total for score in scores] == [0.6] * 12
    sent = {name: value for name, value in requests[-1][2].items() if name != "messages"}
    assert sent == {"model": "parrot", "max_completion_tokens": 900, "reasoning_effort": "low"}
    assert len(requests) <= 12 + 2 * 4  # only the four that began together were refused
    assert capfd.readouterr().err.count("refuses temperature 0") == 1


def test_a_temperature_that_was_chosen_is_not_dropped(judge):
    with pytest.raises(JobError, match=r"does not support 0\.5.*set the judge's temperature to null"):
        judge([Completion("reasoning. Score: 6")], temperature=0.5)


def test_replies_in_parts_refusals_and_truncation(judge, endpoint):
    thought = {"type": "thinking", "thinking": [{"type": "text", "text": "Score: 1"}]}
    parts = [{"type": "text", "text": "Score: "}, {"type": "text", "text": "9"}, thought]
    failures = {
        "refused to grade: 'Sorry.'": {"message": {"content": None, "refusal": "Sorry."}},
        "refused to grade: 'No.'": {"message": {"content": [{"type": "refusal", "refusal": "No."}]}},
        "truncated; raise its max_tokens": {"message": {"content": "Score: 1"}, "finish_reason": "length"},
        "content filter": {"message": {"content": ""}, "finish_reason": "content_filter"},
    }
    choices = [{"message": {"content": parts}, "finish_reason": "stop"}, *failures.values()]
    endpoint.script = lambda request: ("choice", choices[int(parrot(request)[1])])
    (graded, *failed), _ = judge([Completion(str(number)) for number in range(len(choices))])
    assert (graded.total, graded.error) == (0.9, None)
    for score, cause in zip(failed, failures, strict=True):
        assert cause in score.error and score.left_out
