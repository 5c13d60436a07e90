"""verl's GRPO as a method of tp. Nothing here imports verl: it runs as a program, on a Ray that the job starts."""

from pathlib import Path

import tp


@tp.hookimpl
def tp_recipes() -> list[tp.Recipe]:
    return [tp.Recipe.from_folder(Path(__file__).parent / "grpo")]
