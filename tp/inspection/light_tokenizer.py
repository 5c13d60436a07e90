"""What `ChatTokenizer` needs of transformers' tokenizer, from the tokenizers library and Jinja alone.

Importing transformers takes seconds, and loads torch. The tests show that both render and tokenise alike.
"""

import json
import re
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import Template, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tp.errors import InputError

_GENERATION_TAG = re.compile(r"(\{%-?\s*)(end)?generation(\s*-?%\})")


class LightTokenizer:
    def __init__(self, folder: Path) -> None:
        from tokenizers import AddedToken, Tokenizer

        try:
            self._core = Tokenizer.from_file(str(folder / "tokenizer.json"))
            settings = _read(folder / "special_tokens_map.json") | _read(folder / "tokenizer_config.json")
        except Exception as error:  # the library raises a bare Exception
            raise InputError(f"the tokenizer in {folder} is damaged ({error}); copy or download it again") from None
        self._core.no_truncation()
        self._core.no_padding()
        added = sorted(settings.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0]))
        known = {token.content for token in self._core.get_added_tokens_decoder().values()}
        self._core.add_tokens([AddedToken(**token) for _, token in added if token["content"] not in known])
        named = {name: _content(token) for name, token in settings.items() if name.endswith("_token")}
        self._special = {name: token for name, token in named.items() if isinstance(token, str)}
        self._core.add_special_tokens([token for token in self._special.values() if token not in known])
        self.added_tokens_decoder = self._core.get_added_tokens_decoder()
        eos = self._special.get("eos_token")
        self.eos_token_id = self._core.token_to_id(eos) if eos else None
        file = folder / "chat_template.jinja"
        self.chat_template: Any = file.read_text(encoding="utf-8") if file.exists() else settings.get("chat_template")
        if isinstance(self.chat_template, list):
            self.chat_template = {one["name"]: one["template"] for one in self.chat_template}

    def __call__(self, text: str, add_special_tokens: bool = True, **_: Any) -> dict[str, Any]:
        encoding = self._core.encode(text, add_special_tokens=add_special_tokens)
        return {"input_ids": encoding.ids, "offset_mapping": encoding.offsets}

    def decode(self, ids: list[int], **_: Any) -> str:
        return str(self._core.decode(ids, skip_special_tokens=False))

    def get_vocab(self) -> dict[str, int]:
        return dict(self._core.get_vocab())

    def apply_chat_template(self, messages: Any, *, chat_template: str | None, **arguments: Any) -> str:
        source = chat_template or self.chat_template
        if isinstance(source, dict):
            source = source["tool_use" if arguments["tools"] and "tool_use" in source else "default"]
        return _compiled(source).render({"documents": None} | self._special | arguments, messages=messages)


def _read(file: Path) -> dict[str, Any]:
    return dict(json.loads(file.read_bytes())) if file.exists() else {}


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


@cache
def _compiled(source: str) -> Template:
    def refuse(message: str) -> NoReturn:
        raise TemplateError(message)

    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    jinja.filters["tojson"] = lambda value, ensure_ascii=False, **how: json.dumps(
        value, ensure_ascii=ensure_ascii, **how
    )
    jinja.globals.update(raise_exception=refuse, strftime_now=lambda form: datetime.now().strftime(form))
    # transformers' own tag marks what is trained, and writes nothing.
    return jinja.from_string(_GENERATION_TAG.sub(r"\1\2with\3", source))
