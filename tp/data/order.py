"""A shuffle that is computed and never stored, so that a run can resume at any position."""

from hashlib import blake2b

_ROUNDS = 6
_LEAST_HALF = 3  # a Feistel network on fewer bits favours some orders


def draw(*labels: object) -> int:
    """A 64-bit random number that depends on the labels alone."""
    return int.from_bytes(blake2b(repr(labels).encode(), digest_size=8).digest())


def row_at(position: int, rows: int, *, seed: int, epoch: int) -> int:
    """The row at this position of the epoch's permutation of ``range(rows)``."""
    if not 0 <= position < rows:
        raise IndexError(f"position {position} is outside {rows} rows")
    half = max(_LEAST_HALF, ((rows - 1).bit_length() + 1) // 2)
    mask = (1 << half) - 1
    key = draw(int(seed), int(epoch))
    row = int(position)
    while True:  # a Feistel network permutes 4**half numbers; walk on until one of them is a row
        left = row >> half
        right = row & mask
        for turn in range(_ROUNDS):
            left, right = right, left ^ (draw(key, turn, right) & mask)
        row = left << half | right
        if row < rows:
            return row
