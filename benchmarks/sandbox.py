"""How fast the reward ``code`` scores small programs: ``python -m benchmarks.sandbox``.

Each program gets a sandbox of its own, through the worker processes that a job uses. Every other one is wrong.
"""

import sys
import time
from pathlib import Path

from tp.config.schema import Context
from tp.extend.reward import Completion
from tp.rewards.config import RewardConfig, ScoringConfig
from tp.rewards.scorer import Scorer

FEW, MANY = 200, 2000
LEAST_RATE = 20
MOST_RATIO = 12


def program(number: int) -> Completion:
    text = f"```python\ndef total(n):\n    return sum(range(n)) + {number % 2}\n```"
    return Completion(text=text, extra={"tests": f"assert total({number}) == {sum(range(number))}"})


def seconds_for(scorer: Scorer, count: int) -> float:
    start = time.perf_counter()
    scores = scorer.score([[program(number)] for number in range(count)])
    seconds = time.perf_counter() - start
    if [score.total for [score] in scores] != [1, 0] * (count // 2):
        raise SystemExit("a program got the wrong score")
    print(f"{count} programs: {seconds:.1f} s, {count / seconds:.0f} a second")
    return seconds


def main() -> int:
    with Scorer([RewardConfig(name="code")], ScoringConfig(), Context(Path.cwd(), Path.cwd())) as scorer:
        few, many = seconds_for(scorer, FEW), seconds_for(scorer, MANY)
    print(f"ten times as many take {many / few:.1f} times as long")
    return int(MANY / many < LEAST_RATE or many / few > MOST_RATIO)


if __name__ == "__main__":
    sys.exit(main())
