"""Which column of a row plays which part."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tp.data.rows import BadRow, column_name, inside
from tp.data.source_config import ReadingConfig
from tp.errors import suggest

# For each part, the names that mean it. A later rank counts only where no name of an earlier one is there, and two
# names of one rank are ambiguous.
_NAMES: dict[str, list[tuple[str, ...]]] = {
    "chat": [("messages",), ("conversations", "conversation")],
    "prompt": [("instruction",), ("prompt", "question", "problem", "query"), ("input",)],
    "input": [("input",), ("context",)],
    "history": [("history",)],
    "response": [("completion", "response", "output"), ("solution",), ("target",)],
    "answer": [("answer",), ("ground_truth", "expected_answer", "final_answer"), ("reward_model",)],
    "chosen": [("chosen",), ("chosen_response", "response_chosen")],
    "rejected": [("rejected",), ("rejected_response", "response_rejected")],
    "system": [("system", "system_prompt")],
    "tools": [("tools",), ("functions",)],
}
_SETTINGS = {
    "chat": "chat_key",
    "prompt": "input_key",
    "response": "output_key",
    "answer": "output_key",
    "chosen": "chosen_key",
    "rejected": "rejected_key",
    "system": "system_key",
    "tools": "tool_key",
}


@dataclass(frozen=True)
class Columns:
    paths: Mapping[str, tuple[str, ...]]
    """For each part that the row has, its column and then any keys inside it."""
    extra: tuple[str, ...]
    style: str
    twins: tuple[tuple[str, str, str], ...] = ()
    """Two columns that could both be a part, and the complaint if their cells differ."""

    def name(self, part: str) -> str:
        return ".".join(self.paths[part])

    def get(self, part: str, values: dict[str, Any]) -> Any:
        path = self.paths.get(part)
        if path is None:
            return None
        return values.get(path[0]) if len(path) == 1 else inside(values, path)


def _mapped(config: ReadingConfig) -> dict[str, str]:
    given = {part: getattr(config, key) for part, key in _SETTINGS.items()}
    given["prompt"] = config.input_key or config.prompt_key
    return {part: name for part, name in given.items() if name}


def mapped_names(config: ReadingConfig) -> set[str]:
    return {column_name(spelling) for name in _mapped(config).values() for spelling in (name, name.partition(".")[0])}


def prompt_names(config: ReadingConfig) -> list[str]:
    """Of the columns that may hold the prompt, the likeliest first."""
    mapped = [name for part, name in _mapped(config).items() if part in ("chat", "prompt")]
    builtin = [name for part in ("chat", "prompt", "input", "chosen") for rank in _NAMES[part] for name in rank]
    return [*(column_name(name.partition(".")[0]) for name in mapped), *builtin, "text"]


def known_names(config: ReadingConfig) -> set[str]:
    return {name for ranks in _NAMES.values() for rank in ranks for name in rank} | mapped_names(config)


def find_columns(names: tuple[str, ...], config: ReadingConfig, needs_prompt: bool = True) -> Columns:
    """A row needs no prompt where the prompt template makes one of other columns."""
    mapped = _mapped(config)
    twins = []
    paths = {part: _path(name, names, part) for part, name in mapped.items()}
    for part, ranks in _NAMES.items():
        alpaca = "prompt" not in mapped and column_name(paths.get("prompt", ("",))[0]) == "instruction"
        if (
            part in paths
            or (part == "chat" and "prompt" in mapped)
            or (part in ("prompt", "history") and "chat" in paths)
            or (part == "input" and not alpaca)
        ):
            continue
        free = [name for name in names if (name,) not in paths.values()]
        found = next(filter(None, ([name for name in free if column_name(name) in rank] for rank in ranks)), [])
        for other in found[1:]:
            fix = f"choose one with {_SETTINGS[part]}" if part in _SETTINGS else "rename one"
            twins.append((found[0], other, f"both {found[0]!r} and {other!r} could be the {part}; {fix}"))
        if found:
            paths[part] = ("reward_model", "ground_truth") if found[0] == "reward_model" else (found[0],)  # verl's
    texts = [name for name in names if column_name(name) == "text"]
    if texts and needs_prompt and not paths:
        return Columns({"text": (texts[0],)}, tuple(name for name in names if name != texts[0]), "plain text")
    if needs_prompt and not paths.keys() & {"chat", "prompt", "chosen"}:
        raise BadRow(
            f"none of the columns {_listed(names)} is known as a prompt; name it messages, prompt, question or "
            "instruction, or map it with input_key and output_key"
        )
    # A worked solution beside the answer is of use to a reward too.
    both = "answer" in paths and paths["answer"] != paths.get("response")
    used = {path[0] for part, path in paths.items() if len(path) == 1 and not (both and part == "response")}
    return Columns(paths, tuple(name for name in names if name not in used), _style(paths), tuple(twins))


def _path(wanted: str, names: tuple[str, ...], part: str) -> tuple[str, ...]:
    """A setting may name a column in any letter case, or something inside one as ``answers.text.0``."""
    for first, *inner in ([wanted], wanted.split(".")):
        if first in names:
            return (first, *inner)
        if same := [name for name in names if column_name(name) == column_name(first)]:
            return (same[0], *inner)
    if part in ("system", "tools"):  # only some rows have these
        return (wanted,)
    raise BadRow(f"has no column {wanted!r}, which {_SETTINGS[part]} names; {suggest(wanted, map(repr, names))}")


def _style(paths: Mapping[str, tuple[str, ...]]) -> str:
    name = column_name((paths.get("chat") or paths.get("prompt") or ("",))[0])
    if "chat" in paths or not name:
        return "sharegpt" if name == "conversations" else "messages"
    if name == "instruction":
        return "alpaca"
    return "question/answer" if name in ("question", "problem", "query") else "prompt/completion"


def _listed(names: tuple[str, ...]) -> str:
    return "(" + ", ".join(repr(name[:40]) for name in names[:12]) + (", …)" if len(names) > 12 else ")")
