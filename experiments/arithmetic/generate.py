"""Writes train.jsonl and validation.jsonl. No sum of the validation file is trained on, in either order."""

import json
import random
from itertools import combinations_with_replacement
from pathlib import Path

pairs = list(combinations_with_replacement(range(1, 21), 2))
random.Random(0).shuffle(pairs)
for name, chosen in (("validation", pairs[:32]), ("train", pairs[32:])):
    sums = dict.fromkeys(order for a, b in chosen for order in ((a, b), (b, a)))
    rows = (json.dumps({"question": f"What is {a} + {b}?", "answer": str(a + b)}) + "\n" for a, b in sums)
    Path(__file__).with_name(f"{name}.jsonl").write_text("".join(rows))
