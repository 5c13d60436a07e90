"""Loggers that misbehave."""

import os
import time

from tp import Logger, Section, hookimpl, setting


class Options(Section):
    fail_at: int = setting(2, "The step at which it fails, once.")


@hookimpl
def tp_loggers():
    return [
        Logger(name="flaky", writer="spy_loggers:Flaky", options="spy_loggers:Options"),
        Logger(name="crashing", writer="spy_loggers:crash"),
        Logger(name="hanging", writer="spy_loggers:hang"),
        Logger(name="broken", writer="spy_loggers:Flaky", options="absent:Options"),
        Logger(name="lacking", writer="absent:Writer", requires="absent"),
    ]


class Flaky:
    def __init__(self, run, fail_at):
        self.file = run.dir / "sent"
        self.fail_at = None if self.file.exists() else fail_at

    def log(self, step, metrics):
        if step == self.fail_at:
            raise ConnectionError(f"{os.environ['SPY_API_KEY']} was refused")
        if "train/loss" in metrics:
            self.close(step)

    def rewind(self, step):
        pass

    def close(self, outcome):
        with self.file.open("a") as file:
            print(outcome, file=file)


def crash(run):
    os._exit(7)


def hang(run):
    (run.dir / "hung").write_text(str(os.getpid()))
    time.sleep(600)
