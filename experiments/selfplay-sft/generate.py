"""Writes moves.jsonl: every legal move of every position of Nim with piles of 3 and 4, good and bad alike."""

import json
from itertools import product
from pathlib import Path

rows = [
    {"prompt": "".join(f"pile {i}: {size}\n" for i, size in enumerate(piles)), "completion": f"[{pile} {count}]"}
    for piles in product(range(4), range(5))
    for pile, size in enumerate(piles)
    for count in range(1, size + 1)
]
Path(__file__).with_name("moves.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
