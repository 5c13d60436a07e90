"""TRL's trainers as methods of tp. Each folder has one method's manifest; only the loops import TRL."""

from pathlib import Path

import tp


@tp.hookimpl
def tp_recipes() -> list[tp.Recipe]:
    return [tp.Recipe.from_folder(Path(__file__).parent / name) for name in ("grpo", "kto")]
