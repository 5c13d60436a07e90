"""Environments for tests, as a lab's file, and a sampler that says what it is told to."""

from contextlib import nullcontext
from types import SimpleNamespace

import cloudpickle

from tp.inference.sampler import Future, Response

SOURCE = '''
import asyncio, os, random, signal, subprocess, time
from pathlib import Path

from tp import Observation, Outcome


def vowels(text):
    """Random replies almost never tie on this."""
    return sum(letter in "aeiouAEIOU" for letter in text) + sum(map(ord, text)) % 97 / 970


class Echo:
    """Answers after a random delay. One episode in ``flaky`` raises."""

    def __init__(self, turns: int = 3, delay: float = 0, fresh: bool = False, flaky: int = 0):
        self.turns, self.delay, self.fresh, self.flaky, self.said = turns, delay, fresh, flaky, ""

    def reset(self, task):
        return Observation(task.prompt or f"Task {task.seed % 1000}")

    def step(self, action):
        time.sleep(random.SystemRandom().random() * self.delay)
        if self.flaky and sum(map(ord, action.text)) % self.flaky == 0:
            raise OSError("no route")
        self.turns -= 1
        self.said += action.text
        if not self.turns:
            return Outcome(vowels(self.said), reason="over", metrics={"letters": len(self.said)})
        return Observation(f"{self.turns} left", fresh=self.fresh)


class Obedient:
    """Runs the row's column `code` at each step."""

    def reset(self, task):
        self.task, self.turn = task, 0
        return Observation(task.extra.get("first", "Go"))

    def step(self, action):
        self.turn += 1
        return eval(self.task.extra["code"], globals(), {"self": self, "action": action, "turn": self.turn})

    def close(self):
        if path := self.task.extra.get("closed"):
            Path(path).touch()


def wait_for(path):
    while not os.path.exists(path):
        time.sleep(0.01)


class Asynchronous:
    async def reset(self, task):
        self.loop = asyncio.get_running_loop()
        return Observation("Go")

    async def step(self, action):
        await asyncio.sleep(0)
        return Outcome(self.loop is asyncio.get_running_loop())
'''


def write_environments(lab):
    """Returns the name of the file, as a config gives it."""
    (lab / "common/environments").mkdir(parents=True, exist_ok=True)
    (lab / "common/environments/toys.py").write_text(SOURCE)
    return "common/environments/toys.py"


class ScriptedSampler:
    """Stands in for vLLM where a test needs certain words. ``say`` maps a prompt's text to a reply, or to None."""

    leader, length = 0, 2000

    def __init__(self, tokenizer, say=lambda prompt: "ok"):
        self.tokenizer, self.say = tokenizer, say
        self.clock = SimpleNamespace(beat=lambda: None, phase=nullcontext)
        self.aborted, self.most, self.kept = [], 0, {}

    def submit(self, work, items):
        """By way of a pickle, as to a rollout pool."""
        return Future(lambda: cloudpickle.loads(cloudpickle.dumps(work))(self, items))

    def keep(self, key, opener):
        return self.kept.setdefault(key, opener())

    def room(self, request):
        return min(self.length - len(request.ids), request.max_tokens or self.length)

    def serve(self, advance, validation=False):
        running, finished = {}, {}
        while orders := advance(finished):
            self.aborted += [running.pop(key) for key in orders.aborts]
            running |= orders.adds
            self.most = max(self.most, len(running))
            finished = {key: response for key, request in running.items() if (response := self._respond(request))}
            running = {key: request for key, request in running.items() if key not in finished}

    def _respond(self, request):
        if (text := self.say(self.tokenizer.decode(request.ids))) is None:
            return None
        whole = [*self.tokenizer.encode(text), self.tokenizer.end_ids[0]]
        ids = whole[: self.room(request)]
        return Response(ids, [-1.0] * len(ids), self.tokenizer.decode(ids), ids != whole)
