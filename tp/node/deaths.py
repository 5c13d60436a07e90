"""Which process was killed, where it could not say so itself."""

import re
import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from tp.process.children import Child
from tp.runs.run import AttemptFolder

_BY_SRUN = re.compile(r"srun: error: (\S+): tasks? ([\d,-]+): (?!Exited with exit code|Terminated)([A-Z][A-Za-z ]+)")
_NAMES = {signal.strsignal(number): number for number in signal.Signals}


def killed_by(number: int) -> str:
    name = signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"
    hint = "most often the node or the job ran out of memory" if number == signal.SIGKILL else "see the log"
    return f"killed by {name}; {hint}"


def death_among(children: Sequence[Child], *, through_srun: bool) -> str | None:
    """Call it before any is ended. A rank catches SIGTERM once it has started."""
    for rank, child in enumerate(children):
        if child.returncode and child.returncode < 0 and child.returncode != -signal.SIGTERM:
            return f"{'srun' if through_srun else f'rank {rank}'}: {killed_by(-child.returncode)}"
    return None


def death_in(srun_errors: str) -> str | None:
    """Only srun's first report counts, since it then kills the other ranks itself."""
    first = next((line for line in srun_errors.splitlines() if re.search(r": tasks? \d", line)), "")
    found = _BY_SRUN.match(first)
    if found is None:
        return None
    node, ranks, words = found[1], found[2], found[3].strip()
    cause = killed_by(_NAMES[words]) if words in _NAMES else f"killed ({words})"
    return f"rank {ranks} on {node}: {cause}"


@contextmanager
def alive(attempt: AttemptFolder, rank: int, node: str) -> Iterator[None]:
    """A mark that only a killed rank leaves behind. srun says nothing while a process of that rank holds its output."""
    mark = attempt.dir / f"alive.{rank}.{node}"
    with suppress(OSError):
        mark.touch()
    try:
        yield
    finally:
        mark.unlink(missing_ok=True)


def death_by_marks(attempt: AttemptFolder) -> str | None:
    """Once the ranks have ended. Marks from several nodes mean that all were ended together."""
    marks = [mark.name.split(".", 2)[1:] for mark in sorted(attempt.dir.glob("alive.*"))]
    if len({node for _, node in marks}) != 1:
        return None
    ranks = ",".join(rank for rank, _ in marks)
    return f"rank {ranks} on {marks[0][1]}: killed without a word; most often the node ran out of memory, or failed"
