"""The parts, the most telling first."""

import os
from dataclasses import dataclass
from pathlib import Path

_MOST_WORKERS = 12


@dataclass(frozen=True)
class Part:
    name: str
    title: str
    least_share: float
    """Of the whole time, which the parts before it must leave."""
    side: str = ""
    """Who takes GRPO steps in it: tp or trl."""
    tests: tuple[str, ...] = ()
    processes: int = 1
    """That each of its tests starts."""
    only_by_name: bool = False

    def arguments(self, scratch: Path, device: str, selection: str) -> list[str]:
        """Python's."""
        if self.side:
            return ["-m", "benchmarks.gpu_check.steps", self.side, device, str(scratch)]
        # Most of a test's time goes to starting and compiling, so many share the card.
        workers = min(_MOST_WORKERS, len(os.sched_getaffinity(0)) * 3 // 4) // self.processes
        spread = ["-n", str(workers), "--dist", "worksteal"] if workers > 1 and not self.only_by_name else []
        options = ["-v", "-rfEs", "--tb=short", "-p", "no:cacheprovider", f"--basetemp={scratch / self.name}"]
        return ["-m", "pytest", *self.tests, "-k", selection, *options, *spread]


_ALL = [
    Part("steps", "Whole GRPO steps", 0.3, side="tp"),
    Part("tests", "The GPU tests", 0.2, tests=("tests/gpu/test_runs.py", "tests/gpu/test_trainer.py")),
    Part("ranks", "Two ranks on one card", 0.13, tests=("tests/gpu/test_two_ranks.py",), processes=2),
    Part("trl", "The same steps in TRL", 0.25, side="trl"),
    Part("doctor", "The job of tp doctor", 0, tests=("tests/gpu/test_doctor.py",), only_by_name=True),
]
PARTS = {part.name: part for part in _ALL}
