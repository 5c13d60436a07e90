"""Writes moves.jsonl: every legal move of every position of Nim with piles of 2 and 3, good and bad alike."""

import json
from itertools import product
from pathlib import Path

rows = [
    {"prompt": "".join(f"pile {i}: {size}\n" for i, size in enumerate(piles)), "completion": f"[{pile} {count}]"}
    for piles in product(range(3), range(4))
    for pile, size in enumerate(piles)
    for count in range(1, size + 1)
]
Path(__file__).with_name("moves.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
