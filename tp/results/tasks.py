"""What an export, an evaluation or a server is to do, as the ``task.json`` in its own run directory."""

import re
from pathlib import Path
from typing import Any, ClassVar, Self

from tp.config.schema import Context
from tp.envs.task_config import name_fault
from tp.errors import InputError
from tp.inference.config import GenerationConfig
from tp.lab.resolve import Resolved, resolve_on_node
from tp.node.inputs import pins_of
from tp.runs.checkpoints import Checkpoints, step_of
from tp.runs.files import Part, Record
from tp.runs.init_from import initial_pin
from tp.runs.pins import MODEL, TOKENIZER, Pins
from tp.runs.run import Run
from tp.runs.status import status
from tp.runs.store import RunStore

ALL = "all"


class Subject(Part):
    """A run's checkpoint, or a model as it is."""

    run: str | None = None
    """The run's directory."""
    step: str = "latest"
    model: str | None = None
    accepts_changes: bool = False
    """Whether the run's inputs may differ from those that it was trained with."""

    @classmethod
    def of_run(cls, run: Run, step: str | None, *, later: bool = False) -> Self:
        """With ``later`` the job waits for the run, and looks at its checkpoints when it starts."""
        if "checkpointing" not in run.config().values:
            raise InputError(
                f"{run.id} was not trained by tp's trainer, so its output in {run.dir} is in its framework's format; "
                "where that is a Hugging Face folder, use it as a model"
            )
        step = cls.checked_step(step)
        if not (later and status(run).active):
            checkpoint = Checkpoints(run.dir).find(step)
            checkpoint.require_sizes()
            step = str(checkpoint.step)
        return cls(run=str(run.dir), step=step)

    @staticmethod
    def checked_step(step: str | None) -> str:
        if step and not (step.isdecimal() or step in ("latest", "best")):
            raise InputError(f"--step {step}: give a step's number, best or latest")
        return step or "latest"

    @classmethod
    def find(
        cls, store: RunStore, name: str, step: str | None, after: str | None, *, accepts_changes: bool = False
    ) -> Self:
        """``name`` is a run or, where it has a slash or is a folder, a model."""
        try:
            run = store.find(name)
        except InputError:
            if "/" not in name and not Path(name).is_dir():
                raise
            if step is not None:
                raise InputError(f"{name} is a model and not a run, so it has no steps; drop --step") from None
            if accepts_changes:
                raise InputError(
                    f"{name} is a model and not a run, so it has no pinned inputs; drop --accept-changes"
                ) from None
            return cls(model=str(Path(name).resolve()) if Path(name).exists() else name)
        subject = cls.of_run(run, step, later=after is not None and store.find(after) == run)
        return subject.but(accepts_changes=accepts_changes)

    def training(self) -> tuple[Any, Context]:
        """The run's config, with its references followed, and where its paths start."""
        resolved = self._resolved()
        return resolved.config, resolved.context

    def vllm_kwargs(self) -> dict[str, Any]:
        """Those that the run sampled with."""
        generation = getattr(self.training()[0].policy, "generation", None) if self.run else None
        return generation.vllm_kwargs if isinstance(generation, GenerationConfig) else {}

    def require_pinned(self, *inputs: str) -> None:
        """The run's model and tokenizer, and these ``inputs``, must be those that it was trained with."""
        if self.run is None or self.accepts_changes:
            return
        now = pins_of(self._resolved(), (MODEL, TOKENIZER, *inputs)) | initial_pin(Run(Path(self.run)))
        if changes := Pins.of(Path(self.run)).changes_in_words(now):
            raise InputError("; ".join([*changes, "restore that, or take it on purpose with --accept-changes"]))

    def _resolved(self) -> Resolved:
        assert self.run is not None
        run = Run(Path(self.run))
        return resolve_on_node(run.home / "snapshot", run.launch.inputs, checks=False)


class ResultTask(Record):
    name: ClassVar[str]
    entry: ClassVar[str]
    subject: Subject

    @classmethod
    def of(cls, folder: Path) -> Self:
        task = cls.read(folder / "task.json")
        assert task is not None
        return task


class Export(ResultTask):
    name, entry = "export", "tp.results.export:run"
    to: str
    merge: bool = False
    dtype: str | None = None

    def check(self) -> None:
        target = Path(self.to)
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise InputError(f"{target} exists and is not an empty folder; choose another with --to")


class OfCheckpoints(ResultTask):
    steps: tuple[str, ...] = ()
    """Those besides the subject's own, or ``all``."""
    base: bool = False

    def subjects(self) -> list[Subject]:
        """In the order of their steps, each once."""
        if self.subject.run is None:
            return [self.subject]
        checkpoints = Checkpoints(Path(self.subject.run))
        named = [step for step in (self.subject.step, *self.steps) if step != ALL]
        steps = {checkpoints.find(step).step for step in named}
        steps |= set(map(step_of, checkpoints.paths())) if ALL in self.steps else set()
        return [self.subject.but(step=str(step)) for step in sorted(steps)]


class Evaluation(OfCheckpoints):
    name, entry = "eval", "tp.results.evaluation:run"
    lab: str
    overrides: tuple[str, ...] = ()
    sets: tuple[tuple[str, str], ...] = ()
    """Each one's name and file. One file that has no name is among the overrides instead."""

    @property
    def files(self) -> dict[str, str]:
        """Those of ``--data``, by their sets' names. Without any it scores the run's validation rows."""
        return dict(self.sets) or ({"": file} if (file := self._flag("data")) else {})

    @property
    def environment(self) -> str | None:
        return self._flag("environment")

    def _flag(self, name: str) -> str | None:
        return next((flag.partition("=")[2] for flag in self.overrides if flag.startswith(f"--{name}=")), None)


class Matches(OfCheckpoints):
    name, entry = "eval", "tp.results.matches:run"
    opponents: tuple[str, ...] = ()
    games: int | None = None


def label_of(text: str) -> str:
    """As a set's name."""
    name = re.sub(r"[^\w.+@ -]+", "_", text).lstrip(".+@ -")
    return f"{name}_set" if name_fault(name) else name


class Benchmarks(ResultTask):
    name, entry = "eval", "tp.results.benchmarks:run"
    tasks: tuple[str, ...]
    limit: int | None = None
    length: int | None = None
    base: bool = False
    run_code: bool = False
    """Whether a task may run the code that the model writes."""


class Serving(ResultTask):
    name, entry = "serve", "tp.results.serving:run"
    served_name: str
    key_digest: str
    """SHA-256 of the key, which is shown once and never stored."""
    length: int | None = None
    port: int | None = None


class Address(Record):
    """``address.json``, written by a server's job once it answers."""

    host: str
    port: int
