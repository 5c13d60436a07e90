"""The built-in cooker, and what is asked of any cooker's result."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from tp.config.schema import Section, setting
from tp.data.energon.loader_config import EnergonCookerConfig
from tp.data.example import Message
from tp.data.formats import check_turns
from tp.data.rows import BadRow
from tp.data.turns import read_tools, read_turns
from tp.errors import InputError
from tp.extend.energon import Conversation

Cook = Callable[[Mapping[str, bytes]], Conversation]


class ConversationOptions(Section):
    member: str = setting("json", "The extension of the file that holds the messages.", min_length=1)


def generic_conversation(files: Mapping[str, bytes], member: str = "json") -> Conversation:
    try:
        row = json.loads(_file(files, member))
    except (ValueError, RecursionError) as error:
        raise BadRow(f"its {member} file is not JSON ({error})") from None
    if not isinstance(row, dict) or "messages" not in row:
        raise BadRow(f"its {member} file should be an object with messages; tp data --to-energon converts others")
    media = row.get("media") or []
    if not isinstance(media, list) or not all(isinstance(item, dict) and "member" in item for item in media):
        raise BadRow('media should be a list such as [{"type": "image", "member": "png"}]')
    messages = read_turns(row["messages"], "messages")
    for item in (*media, *media_parts(messages)):
        if item.get("type") != "image":
            raise BadRow(f"has a part of type {item.get('type')}, and tp reads text and images only")
    order = [part.pop("media_index", None) for part in media_parts(messages)]
    if not all(type(index) is int for index in order) or sorted(order) != list(range(len(media))):
        raise BadRow(f"has {len(media)} media item(s) and the media_index values {order}; refer to each exactly once")
    images = [_file(files, str(media[index]["member"])) for index in order]
    return Conversation(messages, images, read_tools(row.get("tools"), "tools"))


def media_parts(messages: list[Message]) -> list[dict[str, Any]]:
    parts = (part for turn in messages if isinstance(turn["content"], list) for part in turn["content"])
    return [part for part in parts if part["type"] != "text"]


def _file(files: Mapping[str, bytes], extension: str) -> bytes:
    if extension not in files:
        raise BadRow(f"has no {extension} file, only {', '.join(files)}")
    return files[extension]


def load_cooker(config: EnergonCookerConfig, family: str) -> Cook:
    """The cooker with its options. It raises `BadRow` for a sample that cannot be trained on."""
    function, options = config.load()
    return partial(_cook, partial(function, **options), config.name, family)


def _cook(function: Cook, name: str, family: str, files: Mapping[str, bytes]) -> Conversation:
    with blamed_on(name):
        conversation = function(files)
        if not isinstance(conversation, Conversation):
            raise BadRow(f"{name} returned {type(conversation).__name__}, and must return a Conversation")
        check_turns(conversation.messages, "conversations", media=True)
        parts = len(media_parts(conversation.messages))
        if parts != len(conversation.images):
            raise BadRow(f"{name} returned {len(conversation.images)} image(s) for {parts} image part(s)")
    if parts and family == "text":
        raise BadRow("has an image, and model_family is text; choose qwen or smolvlm, with a model of that kind")
    return conversation


@contextmanager
def blamed_on(component: str) -> Iterator[None]:
    """Whatever a component raises over a sample becomes a `BadRow`."""
    try:
        yield
    except BadRow:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())
        told = isinstance(error, InputError)
        raise BadRow(cause if told else f"{component} raised {type(error).__name__}: {cause}") from None
