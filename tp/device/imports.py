"""Changes what a dependency finds while it is imported."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any


@contextmanager
def replaced(modules: Mapping[str, Any]) -> Iterator[None]:
    """Stands in for those that are not imported yet. None makes a module seem absent."""
    stand_ins = {name: module for name, module in modules.items() if name not in sys.modules}
    sys.modules.update(stand_ins)
    try:
        yield
    finally:
        for name in stand_ins:
            del sys.modules[name]


def keep_sklearn_from_transformers() -> None:
    """With any tokenizer, transformers 5.19.0 loads sklearn, scipy and pandas, to tune its assisted generation.

    It asks only once whether there is an sklearn. Other code can still import it.
    """
    with replaced({"sklearn": None}):
        from transformers.utils import is_sklearn_available

        is_sklearn_available()
