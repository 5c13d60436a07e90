"""One source of data as a stream of examples, with an account of every row."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from tp.config.schema import Context
from tp.data import hosted
from tp.data.columns import Columns, find_columns, known_names, mapped_names
from tp.data.doubts import doubts
from tp.data.example import Example
from tp.data.files import find_files, read_rows
from tp.data.formats import RowFormat
from tp.data.meaning import interpreted
from tp.data.prompts import PromptTemplate
from tp.data.rows import BadRow, LeftOut, Row
from tp.data.skimming import Skimmer
from tp.data.source_config import Need, SourceConfig, read_text
from tp.errors import InputError
from tp.extend.data_layout import DataLayout
from tp.extend.loading import describe
from tp.extend.registry import components

_Finish = Callable[[Example], Example]
_REPORTED = 5
_MOST_DOUBTS = 20
_SPLIT = re.compile(r"(train|test|val|valid|validation)(?![a-z])")


class Source:
    """Iterate over it once; then `formats`, `skipped` and `notes` say what was found.

    Each example goes through ``finish``, which may raise `BadRow`.
    """

    def __init__(
        self, config: SourceConfig, context: Context, need: Need | None, finish: _Finish = lambda example: example
    ) -> None:
        self.config = config
        self.need = need
        self._finish = finish
        self.name = config.data_path or config.dataset_name or config._task_of({})
        self.files = files_of(config, context)
        text = read_text(config.prompt_file, context) if config.prompt_file else config.prompt_template
        template = PromptTemplate.read(text) if text else None
        file = config.system_prompt_file
        system = read_text(file, context).rstrip("\n") if file else config.system_prompt
        self._format = RowFormat(
            need=need, template=template, system=system, reader=context._reader, mixes_tasks=config._mixes_tasks()
        )
        needs_prompt = template is None or template.takes_prompt
        self._columns = lru_cache(256)(partial(find_columns, config=config, needs_prompt=needs_prompt))
        self._layouts = lru_cache(256)(partial(_layouts_for, config=config))
        self.formats: Counter[str] = Counter()
        self.skipped = 0
        self.skimmer: Skimmer | None = None
        self.has_ended = False
        """Whether it has been read to its end."""
        self._notes: list[str] = []
        self._doubts: Counter[str] = Counter()
        self._first_doubted: dict[str, str] = {}
        if len(parts := {m[0] for file in self.files if (m := _SPLIT.match(file.name.lower()))}) > 1:
            self._notes.append(f"{self.name}: reads {' and '.join(sorted(parts))} files as one set; a glob picks some")

    def skim(self, watched: set[str]) -> Skimmer:
        """From now on it yields only the rows that a `Skimmer` wants."""
        self.skimmer = Skimmer(self.config, sum(file.stat().st_size for file in self.files), watched)
        return self.skimmer

    @property
    def skimmed(self) -> int:
        return self.skimmer.skimmed if self.skimmer else 0

    @property
    def is_whole(self) -> bool:
        return self.has_ended and not self.skimmed

    @property
    def notes(self) -> list[str]:
        """Each doubt once, with the first row that raised it and their number."""
        least = "" if self.is_whole else "at least "
        counted = [f"{self._first_doubted[text]}: {least}{n:,} row(s) {text}" for text, n in self._doubts.items()]
        skipped = f"{self.name}: skipped {self.skipped} of {self.skipped + self.formats.total()} rows"
        return self._notes + counted + ([skipped] if self.skipped and self.is_whole and self.formats else [])

    def identity(self) -> str:
        """Changes whenever the examples may have."""
        stamps = [(str(file), (stat := file.stat()).st_size, stat.st_mtime_ns) for file in self.files]
        return repr((stamps, self.config._identity(), self._format))

    def __iter__(self) -> Iterator[Example]:
        for number in range(self.config._blank_rows()):
            self.formats["seeds"] += 1
            yield Example([], origin=f"{self.name}: seed {number} of {self.config.split}", _task=str(self.name))
        for file in self.files:
            for example in self._read(file):
                if example is not None:
                    yield example
                if self.skimmer and self.formats and self.skimmer.is_out_of_time:
                    return
        self.has_ended = True
        if not self.formats:
            raise InputError(f"{self.name}: has no usable rows" + (f"; {self.notes[-1]}" if self.notes else ""))

    def read(self, file: Path) -> Iterator[Example]:
        return filter(None, self._read(file))

    def _read(self, file: Path) -> Iterator[Example | None]:
        """None for a row that is skimmed."""
        first: Columns | None = None
        for row in read_rows(file, known_names(self.config), self._notes, self.config.encoding):
            if self.skimmer and not self.skimmer.wants(row):
                yield None
                continue
            try:
                if row.problem:
                    raise BadRow(row.problem)
                task = self.config._task_of(row.values)
                row, layout = self._laid_out(row)
                columns = self._columns(tuple(row.values))
                example = self._format.to_example(row, columns)
                first = first or columns
                unanswered = example.answer is None and example.chosen is None
                if unanswered and columns is not first and not self._format.mixes_tasks:
                    _require_answer(first, columns)
                if self._format.reader > 1:
                    example = interpreted(example, self.need, self.config.drop_reasoning)
                found = set(doubts(example, row.values, columns, self._format))
                example = self._finish(replace(example, _task=task) if task else example)
            except BadRow as problem:
                self._skip(f"{row.origin}: {problem}", hint=first is not None)
            except LeftOut as reason:
                self._doubt(str(reason), row)
            else:
                for doubt in sorted(found):
                    self._doubt(doubt, row)
                self.formats[(layout or columns.style) + (" pairs" if example.chosen else "")] += 1
                yield example

    def _laid_out(self, row: Row) -> tuple[Row, str | None]:
        """The row under the columns that tp knows, and the name of the layout that it had."""
        for layout in self._layouts(tuple(row.values)) if self._format.reader > 1 else ():
            if (values := _converted(layout, row.values)) is not None:
                return Row(row.origin, values), layout.name
        return row, None

    def _doubt(self, text: str, row: Row) -> None:
        if text in self._doubts or len(self._doubts) < _MOST_DOUBTS:
            self._first_doubted.setdefault(text, row.origin)
            self._doubts[text] += 1

    def _skip(self, problem: str, hint: bool) -> None:
        if not self.config.skip_bad_rows:
            raise InputError(problem + (" (skip_bad_rows leaves such rows out)" if hint else "")) from None
        self.skipped += 1
        if self.skipped <= _REPORTED:
            self._notes.append(f"skipped {problem}")


def files_of(config: SourceConfig, context: Context) -> list[Path]:
    if config._blank_rows():
        return []
    return find_files(config.data_path, context, config.split) if config.data_path else [hosted.fetch(config, context)]


def _layouts_for(names: tuple[str, ...], config: SourceConfig) -> list[DataLayout]:
    """The one that asks for the most columns comes first."""
    free = set(names) - mapped_names(config)
    fitting = [layout for layout in components("data_layouts").values() if free.issuperset(layout.columns)]
    return sorted(fitting, key=lambda layout: -len(layout.columns))


def _converted(layout: DataLayout, values: dict[str, Any]) -> dict[str, Any] | None:
    try:
        converted = layout.convert(values)
    except (BadRow, LeftOut):
        raise
    except Exception as error:  # a plugin's code can raise anything
        raise BadRow(f"in the layout {layout.name}: {describe(error)}") from None
    if not isinstance(converted, dict | None):
        raise BadRow(f"the layout {layout.name} gave a {type(converted).__name__}, and must give a dict or None")
    return converted


def _require_answer(first: Columns, columns: Columns) -> None:
    """A misspelt key in one row would otherwise pass as a prompt without an answer."""
    for part in ("answer", "response", "chosen", "rejected"):
        if part in first.paths and part not in columns.paths and "chat" not in columns.paths:
            raise BadRow(f"has no {first.name(part)!r}, which the first row has; add it")
