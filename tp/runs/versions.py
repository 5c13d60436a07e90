"""The software with which an attempt ran."""

from contextlib import suppress

from tp.errors import InputError
from tp.runs.files import Record
from tp.runs.run import Run


class Versions(Record):
    """``attempts/N/versions.json``, written by rank 0."""

    tp: str
    python: str
    engines: dict[str, str]
    plugins: dict[str, str]

    @classmethod
    def latest(cls, run: Run) -> "Versions | None":
        for index in reversed(range(len(run.history().attempts))):
            with suppress(InputError):
                if found := cls.read(run.attempt(index).dir / "versions.json"):
                    return found
        return None

    def by_name(self) -> dict[str, str]:
        return {"tp": self.tp, "python": self.python} | self.engines | self.plugins

    def changes_since(self, before: "Versions") -> list[str]:
        old, new = before.by_name(), self.by_name()
        return [f"{name} {old[name]} to {new[name]}" for name in new if old.get(name, new[name]) != new[name]]
