"""What a run's inputs were when it was submitted, so that it cannot go on with others unawares."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from pydantic import Field
from xxhash import xxh3_128

from tp.runs.digests import read_digest
from tp.runs.files import Part, Record

MODEL = "the model"
TOKENIZER = "the tokenizer"
INITIAL_WEIGHTS = "the copy of the --init-from weights"
TRAINING_DATA = "the training data"
VALIDATION_DATA = "the validation data"
_WHOLE_BYTES = 512 << 20
_BLOCKS = 4096
_BLOCK_BYTES = 4096


class Pin(Part):
    source: str
    """As the config names it."""
    fingerprint: str


class Accepted(Part):
    """A change that the user took on purpose."""

    what: str
    step: int
    before: Pin


class Pins(Record):
    """``inputs.json``, written by the command that submits. The first attempt adds what only a node can see."""

    inputs: dict[str, Pin] = Field(default={})
    """By words such as "the model"."""
    accepted: tuple[Accepted, ...] = ()
    accepting: bool = False
    """Whether the current launch was given --accept-changes."""

    @classmethod
    def of(cls, run_dir: Path) -> "Pins":
        """A run of tp 0.1.0 has none until it is resumed."""
        return cls.read(run_dir / "inputs.json") or cls()

    def save(self, run_dir: Path) -> None:
        self.write(run_dir / "inputs.json")

    def changed(self, now: Mapping[str, Pin]) -> list[str]:
        return [what for what, pin in now.items() if self.inputs.get(what, pin).fingerprint != pin.fingerprint]

    def changes_in_words(self, now: Mapping[str, Pin]) -> list[str]:
        def line(what: str) -> str:
            was, source = self.inputs[what].source, now[what].source
            where = source if was == source else f"{source}, and was {was}"
            return f"{what} has changed since the run was submitted ({where})"

        return list(map(line, self.changed(now)))


def fingerprint(files: Sequence[Path], settings: str = "") -> str:
    """Of their contents in this order, wherever they lie. Of large ones it reads the sizes, and blocks throughout."""
    sizes = [file.stat().st_size for file in files]
    total = sum(sizes)
    digest = xxh3_128(f"{sizes}{settings}".encode())
    for file, size in zip(files, sizes, strict=True):
        if total <= _WHOLE_BYTES or size <= _BLOCKS * _BLOCK_BYTES // len(files):
            digest.update(read_digest(file, cached=True).xxh3_128.encode())
            continue
        count = max(2, _BLOCKS * size // total)
        with file.open("rb", buffering=0) as stream:
            for number in range(count):
                stream.seek(max(0, size - _BLOCK_BYTES) * number // (count - 1))
                digest.update(stream.read(_BLOCK_BYTES))
    return digest.hexdigest()
