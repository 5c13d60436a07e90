"""Environments for tests, as a lab's file, and a sampler that says what it is told to."""

from dataclasses import replace
from types import SimpleNamespace

from tp.device import world
from tp.device.clock import Clock
from tp.inference.config import GenerationConfig, VllmConfig
from tp.inference.limits import Limits
from tp.inference.request import Response
from tp.inference.sampler import LocalSampler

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


class ScriptedSampler(LocalSampler):
    """tp's own scheduler, with a stand-in for vLLM where a test needs certain words.

    ``say`` maps a prompt's text to a reply, or to None for one that is not ready.
    """

    def __init__(self, tokenizer, say=lambda prompt: "ok", length=2000):
        self.tokenizer, self.say = tokenizer, say
        self.aborted, self.most = [], 0
        limits = Limits(tokenizer, GenerationConfig(vllm_cfg=VllmConfig(tensor_parallel_size=1)), length)
        self.kept = limits.kept
        super().__init__(SimpleNamespace(updates=0), limits, Clock(), _ScriptedBatch(self))

    def _respond(self, request):
        if (text := self.say(self.tokenizer.decode(request.ids))) is None:
            return None
        whole = [*self.tokenizer.encode(text), self.tokenizer.end_ids[0]]
        ids = whole[: self.limits.room(request)]
        return Response(ids, [-1.0] * len(ids), self.tokenizer.decode(ids), ids != whole)


class _ScriptedBatch:
    most_tokens, most_requests = 10**9, 10**4

    def __init__(self, sampler):
        self.sampler, self.running = sampler, {}

    def __len__(self):
        return len(self.running)

    def ready(self, policy, version):
        assert not self.running

    def change(self, update):
        self.sampler.aborted += [self.running.pop(key) for key in update.aborts]
        self.running |= update.adds
        self.sampler.most = max(self.sampler.most, len(self.running))

    def step(self):
        responses = {key: self.sampler._respond(submission.request) for key, submission in self.running.items()}
        self.running = {key: self.running[key] for key, response in responses.items() if not response}
        return {key: replace(response, rank=world.rank()) for key, response in responses.items() if response}

    def so_far(self, key):
        return self.running[key].begun

    def length(self, key):
        return 0
