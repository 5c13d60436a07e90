"""KTO's keys, and what it needs of a row."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, Literal

from tp import Context, DataConfig, Example, Finding, InputError, setting
from tp.data.rows import as_text, column_name
from tp.data.source import Source
from tp_trl.config import TrainerConfig

_LABELS = {**dict.fromkeys(("true", "1", "yes"), True), **dict.fromkeys(("false", "0", "no"), False)}
_FIRST_ROWS = 100
_SMALL_BYTES = 10 << 20


def labelled(example: Example) -> Iterator[dict[str, Any]]:
    """A row as TRL takes it. A preference pair makes two."""
    if example.chosen and example.rejected:
        yield {"prompt": example.messages, "completion": example.chosen, "label": True}
        yield {"prompt": example.messages, "completion": example.rejected, "label": False}
        return
    if not (completion := example.messages[len(example.prompt) :]):
        raise InputError(f"{example.origin}: has no completion; add one, or name its column with output_key")
    labels = [as_text(value) for name, value in example.extra.items() if column_name(name) == "label"]
    if not labels:
        raise InputError(f"{example.origin}: has no label; add a column label, true for a good completion")
    if (label := _LABELS.get(labels[0].strip().lower())) is None:
        raise InputError(f"{example.origin}: the label {labels[0][:40]!r} is unclear; write true or false")
    yield {"prompt": example.prompt, "completion": completion, "label": label}


class LabelledData(DataConfig):
    def check(self, context: Context) -> Iterable[Finding]:
        findings = list(super().check(context))
        yield from findings
        for key, source in (self.sources("train") | self.sources("validation")).items():
            try:
                if source.data_path and not findings:
                    _read(Source(source, context, None), _FIRST_ROWS)
            except InputError as error:
                yield Finding(f"{key}.data_path", str(error))

    def fetch(self, context: Context) -> None:
        super().fetch(context)
        for settings in (self.sources("train") | self.sources("validation")).values():
            source = Source(settings, context, None)
            _read(source, None if sum(file.stat().st_size for file in source.files) <= _SMALL_BYTES else _FIRST_ROWS)


def _read(source: Source, rows: int | None) -> None:
    for example in islice(source, rows):
        list(labelled(example))


class KTOConfig(TrainerConfig):
    data: LabelledData
    beta: float = setting(0.1, "The larger, the closer the policy stays to the initial model.", gt=0, often=True)
    loss_type: Literal["kto", "apo_zero_unpaired"] = setting("kto", "The loss.")
    desirable_weight: float = setting(1.0, "Weight of the good completions.", ge=0, often=True)
    undesirable_weight: float = setting(1.0, "Weight of the bad ones.", ge=0, often=True)
    max_length: int = setting(1024, "A prompt and its completion are cut to this many tokens.", ge=2, often=True)

    def check(self, context: Context) -> Iterable[Finding]:
        if self.loss_type == "kto" and self.per_device_train_batch_size < 2:
            yield Finding("per_device_train_batch_size", "KTO compares a batch's rows, so it needs 2 at least")
        yield from super().check(context)
