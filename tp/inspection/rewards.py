"""Whether the rewards would tell a right reply from a wrong one, on this data and with this prompt."""

import re
from collections.abc import Iterator, Mapping, Sequence

from tp.config.schema import Finding
from tp.data.example import Example
from tp.inspection.code import COMPARING, RewardScores
from tp.inspection.probes import short_answer
from tp.inspection.samples import prompt_text
from tp.rewards.code_tests import COLUMNS
from tp.rewards.config import RewardConfig
from tp.rewards.text import last_match

_ENOUGH_ROWS = 20
_NEARLY_ALL = 0.9
_LONG_WORDS = 12


def score_findings(
    tried: Mapping[str, tuple[RewardConfig, RewardScores]], is_paid_otherwise: bool
) -> Iterator[Finding]:
    """``tried`` is by each reward's key. An environment or a reward model would pay otherwise."""
    doubted = False
    for key, (reward, scores) in tried.items():
        for finding in [*scores.findings, *_ranking(key, reward, scores)]:
            doubted = True
            yield Finding(key, finding.message, finding.warning)
    for finding in _about_none(tried, is_paid_otherwise):
        doubted = True
        yield finding
    paying = [scores for reward, scores in tried.values() if reward.weight]
    if paying and not (doubted or is_paid_otherwise) and all(map(_is_constant, paying)):
        message = "every reply that was tried earns the same, even an empty one; see `tp score` if that is not meant"
        yield Finding(next(iter(tried)).rpartition(".")[0], message, warning=True)


def _is_constant(scores: RewardScores) -> bool:
    """A reward that checks a reply by itself, as by running tests, may rightly give all that were tried 0."""
    given = {score for row in scores.right + scores.wrong for score in row}
    return len(given) == 1 and (scores.reads_answer or given != {0})


def _about_none(tried: Mapping[str, tuple[RewardConfig, RewardScores]], is_paid_otherwise: bool) -> Iterator[Finding]:
    each = [scores for _, scores in tried.values()]
    if not each:
        return
    nothing_pays = not is_paid_otherwise and all(scores.never_applies for scores in each)
    for key, (reward, scores) in tried.items():
        if scores.never_applies:
            row = scores.inapplicable[0]
            fix = f"code needs {COLUMNS}" if reward.name == "code" else "return a number where it applies"
            message = f"{reward.name} returned None for every row that was tried, {_with_columns(row)}; {fix}"
            yield Finding(key, message, warning=not nothing_pays)
    unscored = [row for row in each[0].inapplicable if all(row in scores.inapplicable for scores in each)]
    if unscored and not (is_paid_otherwise or nothing_pays):
        message = f"every reward returned None for some rows, which would be left out, {_with_columns(unscored[0])}"
        yield Finding(next(iter(tried)), message, warning=True)


def _with_columns(row: Example) -> str:
    return f"such as {row.origin}, whose other columns are {list(row.extra)}"


def _ranking(key: str, reward: RewardConfig, scores: RewardScores) -> Iterator[Finding]:
    pairs = [(right, wrong) for right, wrong in zip(scores.right, scores.wrong, strict=True) if right]
    # No reply that is tried need match a pattern of the user's.
    if not (scores.reads_answer and pairs) or reward.options.get("pattern"):
        return
    # The reply that repeats the prompt is left out, since a prompt may hold its answer.
    paid = sum(max(right) > max(wrong[:3]) for right, wrong in pairs)
    if paid <= len(pairs) / 2:
        outcome = f"scores the reference no higher than a wrong answer, in {len(pairs) - paid} of {len(pairs)} rows"
        tried = "it was tried bare, boxed, tagged and as the prompt shows; try your own form with `tp score`"
        yield Finding(key, f"{reward.name} {outcome}; {tried}", warning=True)
    elif reward.weight < 0:
        yield Finding(key, f"{reward.name} has a negative weight, so right answers are punished", warning=True)


def data_findings(key: str, reward: RewardConfig, rows: Sequence[Example], thinking: str | None) -> Iterator[Finding]:
    """What the built-in rewards need of the rows."""
    prompts = "\n".join(map(prompt_text, rows[:_ENOUGH_ROWS]))
    if reward.name in COMPARING:
        yield from (Finding(key, doubt, warning=True) for doubt in _about_answers(reward, rows, prompts))
    if reward.name == "format":
        tags = re.findall(r"<(\w+)>", str(reward.options.get("pattern", "<think>")))
        if "think" in tags and thinking == "off":
            yield Finding(key, "format wants <think>, and the chat template has turned thinking off", warning=True)
        elif unasked := [tag for tag in tags if f"<{tag}>" not in prompts and not (tag == "think" and thinking)]:
            message = f"format wants <{unasked[0]}>, which no prompt asks for; ask for it in data.default.system_prompt"
            yield Finding(key, message, warning=True)


def _about_answers(reward: RewardConfig, rows: Sequence[Example], prompts: str) -> Iterator[str]:
    answered = [(row, answer) for row in rows if (answer := short_answer(row))]
    if not answered:
        return
    if reward.name == "exact_match" and not reward.options.get("pattern"):
        wholes = [str(row.answer) for row, _ in answered if not str(row.answer).startswith(("[", "{"))]
        if sum("####" in text or len(text.split()) > _LONG_WORDS for text in wholes) > len(answered) / 2:
            yield "the references are whole solutions, which no reply will equal; use math, or give a pattern"
        elif (asked := re.search(r"\\boxed|<answer>|####|[Ss]tep by step", prompts)) and asked[0] not in "".join(
            wholes
        ):
            yield f"the prompts say {asked[0]}, and exact_match wants the bare answer; use math, or give a pattern"
    if reward.name == "exact_match":
        yield from _about_bare_answers([answer for _, answer in answered], reward.options.get("pattern"))
    if reward.name == "math":
        prose = [text for _, text in answered if len(text.split()) > 4 and not re.search(r"[\d\\$=]", text)]
        if len(prose) > len(answered) / 2:
            yield f"the references are prose, such as {prose[0][:40]!r}, which math cannot compare; see output_key"
    if all(_is_a_place(row, answer) for row, answer in answered):
        yield "the references count places in the list of choices; write the letter or the text that a reply would give"
    if len(answered) < _ENOUGH_ROWS:
        return
    if len({answer for _, answer in answered}) == 1:
        yield f"every row that was tried has the answer {answered[0][1][:40]!r}; name the right column with output_key"
    elif sum(_gives_away(prompt_text(row), answer) for row, answer in answered) > _NEARLY_ALL * len(answered):
        yield f"the prompts give their answers away, as in {answered[0][0].origin}; check input_key"


def _is_a_place(row: Example, answer: str) -> bool:
    choices = row.extra.get("choices") or row.extra.get("options")
    if not isinstance(choices, list) or not answer.isdecimal():
        return False
    return int(answer) <= len(choices) and not all(str(choice).isdecimal() for choice in choices)


def _about_bare_answers(answers: list[str], pattern: str | None) -> Iterator[str]:
    floats = [answer for answer in answers if re.fullmatch(r"-?\d+\.0", answer)]
    picked = [(answer, last_match(pattern, answer)) for answer in answers if pattern and " " not in answer]
    cut = [(answer, part) for answer, part in picked if part not in (None, answer)]
    if len(floats) > len(answers) / 2:
        yield f"references such as {floats[0]} equal no whole number as text; use math, or write them without .0"
    elif len(cut) > len(answers) / 10:
        yield f"the pattern picks {cut[0][1]!r} out of the reference {cut[0][0]!r}; let it match a whole answer"


def _gives_away(prompt: str, answer: str) -> bool:
    labelled = rf"(?:####|\\boxed\{{|answer(?: is|:)|=)\s*{re.escape(answer)}(?![\w/^]|\.\d|\s*[-+*])"
    return prompt.strip() == answer or bool(re.search(labelled, prompt, re.IGNORECASE))
