"""One source of data as a stream of examples, with an account of every row."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from pathlib import Path

from tp.config.schema import Context
from tp.data import hosted
from tp.data.columns import Columns, find_columns, known_names
from tp.data.example import Example
from tp.data.files import find_files, read_rows
from tp.data.formats import to_example
from tp.data.prompts import template_parts
from tp.data.rows import BadRow, column_name
from tp.data.source_config import Need, SourceConfig, read_text
from tp.errors import InputError

_Finish = Callable[[Example], Example]
_REPORTED = 5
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
        self.name = config.data_path or config.dataset_name
        self.files = find_files(config.data_path, context) if config.data_path else [hosted.fetch(config)]
        template = read_text(config.prompt_file, context) if config.prompt_file else config.prompt_template
        self._template = template_parts(template) if template else None
        file = config.system_prompt_file
        self._system = read_text(file, context).rstrip("\n") if file else config.system_prompt
        self._columns = lru_cache(256)(partial(find_columns, config=config))
        self.formats: Counter[str] = Counter()
        self.skipped = 0
        self.notes: list[str] = []
        if len(parts := {m[0] for file in self.files if (m := _SPLIT.match(file.name.lower()))}) > 1:
            self.notes.append(f"{self.name}: reads {' and '.join(sorted(parts))} files as one set; a glob picks some")

    def identity(self) -> str:
        """Changes whenever the examples may have."""
        stamps = [(str(file), (stat := file.stat()).st_size, stat.st_mtime_ns) for file in self.files]
        return repr((stamps, self.config, self.need, self._template, self._system))

    def __iter__(self) -> Iterator[Example]:
        ties = 0
        for file in self.files:
            for example in self.read(file):
                ties += example.chosen is not None and example.chosen == example.rejected
                yield example
        if not self.formats:
            raise InputError(f"{self.name}: has no usable rows" + (f"; {self.notes[-1]}" if self.notes else ""))
        if self.skipped:
            self.notes.append(f"{self.name}: skipped {self.skipped} of {self.skipped + self.formats.total()} rows")
        if ties:
            self.notes.append(f"{self.name}: in {ties} row(s) chosen equals rejected; they are kept, and teach nothing")

    def read(self, file: Path) -> Iterator[Example]:
        first: Columns | None = None
        for row in read_rows(file, known_names(self.config), self.notes, self.config.encoding):
            try:
                if row.problem:
                    raise BadRow(row.problem)
                columns = self._columns(tuple(row.values))
                example = to_example(row, columns, self.need, self._template, self._system)
                if first is None and self.need and not self.formats:
                    self._note_images(columns)
                first = first or columns
                if example.answer is None and example.chosen is None and columns is not first:
                    _require_answer(first, columns)
                example = self._finish(example)
            except BadRow as problem:
                self._skip(f"{row.origin}: {problem}", hint=first is not None)
            else:
                self.formats[columns.style + (" pairs" if example.chosen else "")] += 1
                yield example

    def _note_images(self, columns: Columns) -> None:
        for name in columns.extra:
            if column_name(name) in ("image", "images"):
                self.notes.append(f"{self.name}: the model does not see {name!r}; for SFT, run tp data --to-energon")

    def _skip(self, problem: str, hint: bool) -> None:
        if not self.config.skip_bad_rows:
            raise InputError(problem + (" (skip_bad_rows leaves such rows out)" if hint else "")) from None
        self.skipped += 1
        if self.skipped <= _REPORTED:
            self.notes.append(f"skipped {problem}")


def _require_answer(first: Columns, columns: Columns) -> None:
    """A misspelt key in one row would otherwise pass as a prompt without an answer."""
    for part in ("answer", "response", "chosen", "rejected"):
        if part in first.paths and part not in columns.paths and "chat" not in columns.paths:
            raise BadRow(f"has no {first.name(part)!r}, which the first row has; add it")
