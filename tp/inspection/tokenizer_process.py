"""A process that tries tokenizers. transformers loads torch wherever it finds one, and this process hides it."""

import os
import sys
from contextlib import suppress
from importlib import import_module
from typing import Any

from tp.config.schema import Finding
from tp.extend.loading import describe
from tp.inspection.tokens import TokenReport, TokenTrial, try_tokens
from tp.process import gc_tuning
from tp.process.workers import connect, spawn

_AUTO_TOKENIZER = "transformers.models.auto.tokenization_auto"
_HIDDEN = ("torch", "torchvision", "sklearn", "scipy", "pandas", "PIL")
_SECONDS = 120


class TokenizerProcess:
    """It starts at once, and imports while the data is read. A program that has transformers loaded needs none."""

    def __init__(self) -> None:
        self._child = None if _AUTO_TOKENIZER in sys.modules else spawn(__name__)

    def run(self, trial: TokenTrial) -> TokenReport:
        if self._child is None:
            return _reported(trial)
        _, connection = self._child
        with suppress(EOFError, OSError):
            connection.send(trial)
            if connection.poll(_SECONDS):
                report: TokenReport = connection.recv()
                return report
        self.close()
        return TokenReport([Finding("policy.tokenizer", "is unchecked, since its process hung or died", warning=True)])

    def close(self) -> None:
        if self._child:
            process, connection = self._child
            process.end()
            connection.close()


def _reported(trial: TokenTrial) -> TokenReport:
    try:
        return try_tokens(trial)
    except Exception as error:  # the tokenizers library raises a bare Exception for a damaged file
        return TokenReport([Finding("policy.tokenizer", f"cannot be used: {describe(error)}")])


def serve(descriptor: int) -> None:
    connection = connect(descriptor)
    gc_tuning.spare_imports()
    hidden: dict[str, Any] = dict.fromkeys(_HIDDEN)
    sys.modules.update(hidden)
    os.environ["TRANSFORMERS_VERBOSITY"] = "error"  # it would say that it found no torch
    import_module(_AUTO_TOKENIZER)
    with suppress(EOFError, ConnectionError):  # the command has ended
        while True:
            connection.send(_reported(connection.recv()))
