"""The lines that the job's log gets: one for each step and each validation, and one for each alert."""

from collections.abc import Mapping

from tp.cluster.durations import in_words
from tp.runs.log import say
from tp.runs.records import Progress

_SHOWN = ("loss", "reward", "accuracy", "grad_norm", "critic/loss", "kl", "logprob_gap", "response_length")
_QUIET_STEPS = 20
"""An alert that comes and goes is said again only after it was gone for so long."""


def print_step(step: int, metrics: Mapping[str, float | None], progress: Progress) -> None:
    """A `Listener`."""
    number = f"{step}/{progress.total}" if progress.total else str(step)
    for prefix, title, seconds in (
        ("train/", "step", "perf/step_s"),
        ("val/", "validation at step", "perf/validation_s"),
    ):
        own = {name.removeprefix(prefix): value for name, value in metrics.items() if name.startswith(prefix)}
        if not own:
            continue
        names = [name for name in _SHOWN if name in own] or list(own)[:3]
        figures = ", ".join(f"{name} {'nan' if own[name] is None else format(own[name], '.4g')}" for name in names)
        took = metrics.get(seconds)
        duration = "" if took is None else f", in {took:.1f}s" if took < 60 else f", in {in_words(took)}"
        say(f"{title} {number}: {figures}{duration}")


class AlertLines:
    """A `Listener`."""

    def __init__(self, run: str) -> None:
        self._run = run
        self._last_seen: dict[str, int] = {}

    def __call__(self, step: int, metrics: Mapping[str, float | None], progress: Progress) -> None:
        for alert in progress.alerts or ():
            if alert.kind not in self._last_seen or step > self._last_seen[alert.kind] + _QUIET_STEPS:
                say(f"warning: {alert.in_words(self._run)}")
            self._last_seen[alert.kind] = step
