"""What the command and the rehearsal's processes tell each other, through files in a scratch folder."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from tp.plan.choice import Choice
from tp.runs.files import Part, Record

CORES = 2


class RehearsalSpec(Record):
    inputs: dict[str, Any]
    """What the resolver needs besides the snapshot."""
    ranks: int
    choice: Choice
    """The planned layout, cut down to those ranks."""


class ReportLine(Part):
    """A line of the report."""

    check: str
    status: Literal["passed", "warning", "skipped", "failed"] = "passed"
    detail: str
    figures: dict[str, float] = Field(default={})
    sample: tuple[tuple[str, bool], ...] = ()
    """Stretches of text, each with whether its tokens are trained."""
    traceback: str = ""
    bad_input: bool = False


@dataclass(frozen=True)
class Scratch:
    dir: Path

    @property
    def spec(self) -> RehearsalSpec:
        spec = RehearsalSpec.read(self.dir / "spec.json")
        assert spec is not None
        return spec

    @property
    def snapshot(self) -> Path:
        return self.dir / "snapshot"

    @property
    def model(self) -> Path:
        return self.dir / "model"

    @property
    def other_models(self) -> Path:
        """It has a folder for each role."""
        return self.dir / "models"

    @property
    def run(self) -> Path:
        return self.dir / "run"

    def tell(self, entry: ReportLine) -> None:
        with (self.dir / "report.jsonl").open("ab", buffering=0) as file:
            file.write(entry.model_dump_json().encode() + b"\n")

    def entries(self) -> list[ReportLine]:
        file = self.dir / "report.jsonl"
        lines = file.read_bytes().split(b"\n")[:-1] if file.exists() else []
        return [ReportLine.model_validate_json(line) for line in lines]
