"""The math reward. tp finds the answer and takes it apart, and math-verify compares the formulas."""

from functools import lru_cache

from tp.data.thinking import after_thinking
from tp.errors import InputError
from tp.extend.reward import Completion
from tp.rewards.maths.answer import Answer, read_answer
from tp.rewards.maths.comparison import same_answer
from tp.rewards.references import accepted_answers


def math(completion: Completion) -> bool:
    references = [_reference(text) for text in accepted_answers(completion)]
    given = read_answer(after_thinking(completion.text))
    return any(same_answer(reference, given) for reference in references)


@lru_cache(256)
def _reference(text: str) -> Answer:
    reference = read_answer(text)
    if not reference.text:
        raise InputError(f"the reference {text[:60]!r} has no answer that math-verify can read")
    return reference


# The first call builds the grammar. That belongs to loading, and not to the first answer's time limit.
same_answer(read_answer(r"\frac{1}{2}"), read_answer("So it is $x = 0.5$."))
