"""What a model's safetensors files hold, from their headers alone."""

import json
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from tp.errors import InputError
from tp.models.hub import WEIGHT_INDEX

_LENGTH_BYTES = 8
_LONGEST_HEADER = 100_000_000
"""The format's own limit."""
_AGAIN = "copy or download it again"


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    dtype: str
    shape: tuple[int, ...]
    start: int
    stop: int

    def sample(self, size: int = 4096) -> bytes:
        """Its first, middle and last bytes."""
        size = min(size, self.stop - self.start)
        with self.file.open("rb") as file:
            pieces = []
            for start in (self.start, (self.start + self.stop - size) // 2, self.stop - size):
                file.seek(start)
                pieces.append(file.read(size))
        return b"".join(pieces)


def weight_files(folder: Path) -> list[Path]:
    """As in transformers, a single file wins over an index."""
    single, index = folder / "model.safetensors", folder / WEIGHT_INDEX
    if single.exists():
        return [single]
    if not index.exists():
        raise InputError(
            f"{folder} has neither {single.name} nor {index.name}; copy the whole folder, or use save_pretrained"
        )
    try:
        return [folder / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"{index} is damaged; {_AGAIN}") from None


def stored_tensors(folder: Path) -> dict[str, StoredTensor]:
    """Raises `InputError` for a file that is missing, or not whole."""
    return {name: tensor for file in weight_files(folder) for name, tensor in _header(file).items()}


def tensor_names(folder: Path) -> set[str]:
    """Empty where the weights are not at hand, or are damaged."""
    with suppress(InputError):
        return set(stored_tensors(folder))
    return set()


def _header(path: Path) -> dict[str, StoredTensor]:
    """A check asks many times, and a large model has tens of thousands of tensors."""
    try:
        status = path.stat()
    except OSError as error:
        raise InputError(f"cannot read {path} ({error.strerror}); {_AGAIN}") from None
    return _read_header(path, status.st_size, status.st_ctime_ns)


@lru_cache(maxsize=1024)
def _read_header(path: Path, size: int, _changed: int) -> dict[str, StoredTensor]:
    try:
        with path.open("rb") as file:
            if file.peek(24).startswith(b"version https://git-lfs"):
                raise InputError(f"{path} is a Git LFS pointer, not the weights; run git lfs pull")
            length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
            header = json.loads(file.read(min(length, _LONGEST_HEADER)))
        header.pop("__metadata__", None)
        data = _LENGTH_BYTES + length
        tensors = {
            name: StoredTensor(
                path, entry["dtype"], tuple(entry["shape"]), *(data + at for at in entry["data_offsets"])
            )
            for name, entry in header.items()
        }
    except OSError as error:
        raise InputError(f"cannot read {path} ({error.strerror}); {_AGAIN}") from None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"{path} is damaged, or is no safetensors file; {_AGAIN}") from None
    whole = max((tensor.stop for tensor in tensors.values()), default=data)
    if size != whole:
        raise InputError(f"{path} has {size:,} bytes, and its header says {whole:,}; {_AGAIN}")
    return tensors
