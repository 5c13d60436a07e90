"""Which parts of a reward say whether a response is correct, as opposed to well formed or brief."""

from collections.abc import Mapping

from tp.rewards.config import RewardConfig
from tp.rewards.model import MODEL_REWARD

ENVIRONMENT = "environment"
OF_THE_ANSWER = ("math", "exact_match", "code")
_OF_STYLE = ("format", "length", MODEL_REWARD)
_ROUNDING = 1e-9


def pass_marks(
    rewards: Mapping[str, RewardConfig], has_environment: bool, environment_mark: float | None
) -> dict[str, float]:
    """What each deciding part must reach. ``rewards`` are by their parts' names."""
    given = {name: entry.pass_mark for name, entry in rewards.items() if entry.pass_mark is not None}
    if environment_mark is not None:
        given[ENVIRONMENT] = environment_mark
    answers = [name for name, entry in rewards.items() if entry.name in OF_THE_ANSWER]
    others = [name for name, entry in rewards.items() if entry.name not in _OF_STYLE and entry.weight > 0]
    played = [ENVIRONMENT] if has_environment else []
    return given or dict.fromkeys(answers or others or played, 1.0)


def is_correct(parts: Mapping[str, float], marks: Mapping[str, float]) -> bool:
    """A part that does not apply is left aside, but one must."""
    judged = [parts[name] >= mark - _ROUNDING for name, mark in marks.items() if name in parts]
    return bool(judged) and all(judged)
