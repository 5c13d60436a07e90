"""A row's question, and a Python interpreter in a sandbox that the model may call before it answers."""

from collections.abc import Mapping
from typing import Any

from tp.extend.environment import Action, Observation, Outcome, Task
from tp.sandbox.config import SandboxOptions
from tp.sandbox.session import Sandbox

_TOOL = {
    "type": "function",
    "function": {
        "name": "python",
        "description": "Runs Python, and returns what it prints and its last expression. Variables stay between calls.",
        "parameters": {"type": "object", "properties": {"code": {"type": "string"}}, "required": ["code"]},
    },
}
_ENDS = {
    "exited": "the interpreter exited",
    "failed": "the interpreter exited",
    "crashed": "the interpreter exited",
    "time": "it took too long",
    "memory": "it took too much memory",
    "processes": "it started too many processes",
    "output": "it printed too much",
}


class Python:
    """The first reply without a call is the answer. The run's rewards score it."""

    def __init__(self, shown_characters: int, **options: Any) -> None:
        self._shown = shown_characters
        self._options = SandboxOptions(**options)
        self._sandbox: Sandbox | None = None
        self._calls = 0

    def reset(self, task: Task) -> Observation:
        return Observation(task.prompt, tools=[_TOOL])

    def step(self, action: Action) -> Observation | Outcome:
        if not action.tool_calls:
            return Outcome(metrics={"tool_calls": self._calls})
        self._calls += len(action.tool_calls)
        answers = [self._answer(call) for call in action.tool_calls]
        messages = [{"role": "tool", "name": "python", "content": text} for text, _ in answers]
        return Observation(messages, invalid=not all(is_valid for _, is_valid in answers))

    def close(self) -> None:
        if self._sandbox:
            self._sandbox.close()
            self._sandbox = None

    def _answer(self, call: Mapping[str, Any]) -> tuple[str, bool]:
        if call["name"] != "python" or not isinstance(call["arguments"].get("code"), str):
            return "Error: the only tool is python, and its argument is code", False
        self._sandbox = self._sandbox or Sandbox(self._options)
        result = self._sandbox.run_cell(call["arguments"]["code"])
        text = (result.stdout + result.stderr).rstrip()
        if len(text) > self._shown:
            half = self._shown // 2
            text = f"{text[:half]}\n[cut]\n{text[-half:]}"
        if result.end == "crashed":
            self.close()
        if result.end != "finished":
            text = f"{text}\nError: {_ENDS[result.end]}. All variables are lost.".lstrip()
        return text or "[no output]", True
