"""Finds the images of a row in a data file, in the ways that data sets name them."""

import base64
import binascii
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from tp.data.energon.cooker import media_parts
from tp.data.energon.processor import open_image
from tp.data.example import Example, Message
from tp.data.formats import check_turns
from tp.data.meaning import interpreted
from tp.data.rows import BadRow, column_name, is_empty
from tp.data.turns import as_parts, nested

_COLUMNS = ("images", "image", "media", "image_path", "image_paths", "image_url")
_PLACES = ("bytes", "image", "image_url", "url", "path")
_MARKER = "<image>"


def with_images(example: Example) -> Example:
    """The row as a conversation. Each image is a part with its ``bytes``, where the row refers to it."""
    messages = example.messages + (example.chosen or [])
    check_turns(messages, "conversations", media=True)
    if interpreted(example, "conversations", None).chat_template_kwargs:
        raise BadRow("has its own arguments for the chat template, which shards cannot hold; remove that column")
    listed = _listed(example)
    if listed and not media_parts(messages):
        messages = _marked(messages, len(listed))
    waiting = [part for part in media_parts(messages) if _place(part) is None]
    order: list[Any] = [part.get("media_index", part.get("index")) for part in waiting]
    order = [number if index is None else index for number, index in enumerate(order)]
    if not all(type(index) is int for index in order) or sorted(order) != list(range(len(listed))):
        raise BadRow(
            f"lists {len(listed)} image(s), and its messages have {len(waiting)} place(s) for them; "
            "refer to each exactly once"
        )
    ordered = (listed[index] for index in order)
    folder = Path(example.origin).parent

    def attached(part: dict[str, Any]) -> dict[str, Any]:
        if part["type"] in ("text", "input_text", "output_text"):
            return {"type": "text", "text": part.get("text") or ""}
        if part["type"] not in ("image", "image_url", "input_image"):
            raise BadRow(f"has a part of type {part['type']}, and tp reads text and images only")
        return {"type": "image", "bytes": _read(next(ordered) if _place(part) is None else part, folder)}

    turns = [
        turn if isinstance(turn["content"], str) else turn | {"content": list(map(attached, turn["content"]))}
        for turn in messages
    ]
    return replace(example, messages=turns, chosen=None, rejected=None)


def _listed(example: Example) -> list[Any]:
    for name, cell in example.extra.items():
        if column_name(name) in _COLUMNS and not is_empty(cell):
            cell = nested(cell, name) if isinstance(cell, str) and cell.startswith("[") else cell
            return cell if isinstance(cell, list) else [cell]
    return []


def _marked(messages: list[Message], count: int) -> list[Message]:
    """Images stand where the texts say <image>, or else before the first words of the user."""

    def parts(text: str) -> Iterator[dict[str, Any]]:
        pieces = text.split(_MARKER)
        for number, piece in enumerate(pieces):
            yield from [{"type": "image"}] if number else []
            # A line break beside the marker sets it off, and the model's template does that in its own way.
            piece = piece.removeprefix("\n") if number else piece
            piece = piece.removesuffix("\n") if number < len(pieces) - 1 else piece
            yield from as_parts(piece) if piece else []

    if not any(_MARKER in turn["content"] for turn in messages):
        first = next((turn for turn in messages if turn["role"] == "user"), messages[0])
        messages = [turn | {"content": _MARKER * count * (turn is first) + turn["content"]} for turn in messages]
    return [
        turn | {"content": list(parts(turn["content"]))} if _MARKER in turn["content"] else turn for turn in messages
    ]


def _place(given: Any) -> Any:
    """A path, an address or bytes."""
    while isinstance(given, dict):
        given = next((given[key] for key in _PLACES if given.get(key)), None)
    return given


def _read(given: Any, folder: Path) -> bytes:
    place = _place(given)
    if not isinstance(place, str | bytes):
        raise BadRow(f"names an image as {str(given)[:40]}; give its path")
    content = place if isinstance(place, bytes) else _fetch(place, folder)
    try:
        open_image(content)
    except BadRow as problem:
        raise BadRow(f"{problem}: {place[:200]}" if isinstance(place, str) else str(problem)) from None
    return content


def _fetch(place: str, folder: Path) -> bytes:
    if place.startswith("data:"):
        try:
            return base64.b64decode(place.partition(",")[2])
        except (binascii.Error, ValueError):
            raise BadRow("has an image in a data: address that is not base64; encode it again") from None
    if "://" in (place := place.removeprefix("file://")):
        raise BadRow("names an image by a web address; download it, and give its path")
    try:
        file = folder / Path(place).expanduser()
        if not file.is_file():
            raise BadRow(f"there is no image {file}; paths start at the data file's folder")
        return file.read_bytes()
    except (OSError, ValueError, RuntimeError) as error:
        raise BadRow(f"cannot read the image {place[:200]} ({getattr(error, 'strerror', error)})") from None
