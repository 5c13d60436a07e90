"""What validation checks of the data: the sources' settings, and their first rows."""

from collections.abc import Iterator
from itertools import islice

from tp.config.schema import Context, Finding
from tp.data import hosted
from tp.data.arrow import NoReader
from tp.data.source import Source
from tp.data.source_config import Need, ReadingConfig, SourceConfig
from tp.errors import InputError

_Sources = dict[str, SourceConfig]
_FIRST_ROWS = 100
_FIRST_FILES = 4
# By the source's identity, as a sweep asks about the same files for each of its runs.
_peeked: dict[str, list[str]] = {}


def check_sources(train: _Sources, validation: _Sources, need: Need | None, context: Context) -> Iterator[Finding]:
    if not train:
        yield Finding("train", "the list is empty; add a source")
    unweighted = [key for key, source in train.items() if source.weight is None]
    if 0 < len(unweighted) < len(train):
        yield Finding(unweighted[0], "has no weight, and another source has; give every source one, or none")
    for key, source in train.items():
        if 0.5 < source.split_validation_size < 1:
            message = f"validates on {source.split_validation_size:.0%} of the rows, and trains on the rest"
            yield Finding(f"{key}.split_validation_size", message, warning=True)
    for key, source in validation.items():
        for name in ("weight", "split_validation_size"):
            if getattr(source, name):
                yield Finding(f"{key}.{name}", "applies to training data only; remove it")
    for key, source in (train | validation).items():
        yield from _check_rows(key, source, need, context)


def _check_rows(key: str, source: SourceConfig, need: Need | None, context: Context) -> Iterator[Finding]:
    if any(ReadingConfig.check(source, context)):
        return  # the section that has the wrong setting reports it
    if not (source.data_path or (source.dataset_name and hosted.saved_path(source, context).exists())):
        return
    key = f"{key}.{'data_path' if source.data_path else 'dataset_name'}"
    try:
        for note in _peek(Source(source, context, need)):
            yield Finding(key, note, warning=True)
    except InputError as error:
        yield Finding(key, str(error), warning=isinstance(error, NoReader))


def _peek(source: Source) -> list[str]:
    identity = source.identity()
    if identity not in _peeked:
        list(islice(source, _FIRST_ROWS))
        notes = list(source.notes)
        for file in source.files[1:_FIRST_FILES]:
            next(source.read(file), None)
        _peeked[identity] = notes
    return _peeked[identity]
