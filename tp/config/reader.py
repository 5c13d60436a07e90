"""The one YAML reader. It keeps positions, leaves scalars untyped, and explains what is wrong with a file."""

import json
import re
from functools import lru_cache
from pathlib import Path
from typing import TypeVar

from tp.config.document import Document
from tp.config.node import Node, Place
from tp.config.problems import explain, refuse
from tp.config.schema import Section
from tp.config.values import typed
from tp.errors import InputError

S = TypeVar("S", bound=Section)

MAX_BYTES = 1_000_000


def load(path: Path, schema: type[S]) -> S:
    """A file that stands alone, such as a profile."""
    return convert(read_yaml(path), schema)


def convert(node: Node, schema: type[S]) -> S:
    data = typed(node, schema)
    section, problems = explain(schema, data, node)
    if section is None:
        raise refuse(problems)
    return section


def read_yaml(path: Path) -> Node:
    """The mapping that a file holds. An empty file holds an empty one."""
    node = _parse_file(_read_bytes(path), path.absolute())
    if node.bare and node.to_data() is None:
        return Node({}, node.place)
    if not isinstance(node.value, dict):
        raise InputError(f"{node.place}: a config is a mapping; write lines of `key: value`, a space after the colon")
    return node


def read_text(path: Path) -> str:
    """A small text file, in whichever Unicode encoding an editor saved it."""
    return _decode(_read_bytes(path), path)


def read_value(text: str, place: Place) -> Node:
    """YAML that was typed on the command line."""
    return Document(text, place.source, lines=False).read()


def _read_bytes(path: Path) -> bytes:
    if not path.is_file():
        raise InputError(f"{Place(path)}: {'not a file' if path.exists() else 'no such file'}; check the path")
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{Place(path)}: {error.strerror}") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"{Place(path)}: larger than 1 MB; keep data in a file of its own, and name that here")
    return content


@lru_cache(maxsize=256)
def _parse_file(content: bytes, path: Path) -> Node:
    return Document(_decode(content, path), path).read()


def _decode(content: bytes, path: Path) -> str:
    encoding = json.detect_encoding(content)
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        place = Place(path, error.object.count(b"\n", 0, error.start) + 1)
        raise InputError(
            f"{place}: this is not {encoding.removesuffix('-sig').upper()} text; save the file as UTF-8"
        ) from None
    return re.sub(r"\r+\n|\r", "\n", text.lstrip("\ufeff"))
