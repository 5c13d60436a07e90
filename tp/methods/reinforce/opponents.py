"""Who may take a seat, and what the name of a fixed opponent stands for."""

import json
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from tp.config.endpoint import Address, KeyVariable, api_key, masked
from tp.config.schema import Context, Section, setting
from tp.data.example import Message
from tp.errors import InputError
from tp.models.adapters import Adapter

ADAPTER = "adapter"
"""The peft folder inside a checkpoint."""
WEIGHTS = "adapter_model.safetensors"
_VARIANTS = ("use_dora", "use_rslora", "rank_pattern", "alpha_pattern", "modules_to_save")


@dataclass(frozen=True)
class Player:
    name: str
    kind: Literal["actor", "checkpoint", "adapter", "base", "random", "endpoint"]
    """An actor is the learner. A checkpoint is one of this run's, as an opponent."""
    folder: str | None = None
    temperature: float | None = None
    top_k: int | None = None


def fixed_opponent(name: str, context: Context) -> Player:
    if name in ("random", "base"):
        return Player(name, "random" if name == "random" else "base")
    if name.startswith(("/", ".", "~", "runs/")) or context.locate(name).is_dir():
        return Player(name, "adapter", str(adapter_folder(name, context)))
    return Player(name, "endpoint")


def adapter_folder(path: str, context: Context) -> Path:
    for inside in (WEIGHTS, f"{ADAPTER}/{WEIGHTS}"):
        file = context.locate(f"{path}/{inside}")
        if file.is_file():
            return file.parent.absolute()
    raise InputError(f"{path} has no {WEIGHTS}; name a peft folder, or a self-play run's checkpoints/step_N")


def read_adapter(folder: Path) -> Adapter:
    try:
        config = json.loads((file := folder / "adapter_config.json").read_bytes())
        if variant := next((key for key in _VARIANTS if config.get(key)), None):
            raise InputError(f"{file} sets {variant}, and tp takes plain LoRA adapters only; merge it into its model")
        return Adapter(int(config["r"]), float(config["lora_alpha"]), tuple(config["target_modules"]))
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"{file} is missing, or is not that of a LoRA adapter; save it again with peft") from None


class EndpointConfig(Section):
    base_url: Address = setting("https://openrouter.ai/api/v1", "The OpenAI-compatible endpoint of fixed opponents.")
    api_key_env: KeyVariable | None = setting(
        None, "The variable that holds the key; null is OPENROUTER_API_KEY at OpenRouter, and sends none elsewhere."
    )
    timeout_seconds: float = setting(120, "Time for one request.", gt=0, le=1e5)
    retries: int = setting(4, "Further tries when the endpoint is busy or out of reach.", ge=0)
    temperature: float | None = setting(None, "The opponent's temperature; null is the endpoint's own.", ge=0)
    max_tokens: int | None = setting(None, "Most tokens in its reply; null is the endpoint's own.", ge=1)

    @property
    def key_variable(self) -> str | None:
        return self.api_key_env or (
            "OPENROUTER_API_KEY" if self.base_url.startswith("https://openrouter.ai/") else None
        )

    def key(self) -> str:
        return api_key(self.key_variable)


class Endpoint:
    """Asks from threads, so that no other game waits. The client does the retrying, and honours Retry-After."""

    def __init__(self, config: EndpointConfig) -> None:
        import openai

        self._config = config
        self._key = config.key()
        self._threads = ThreadPoolExecutor(4096)  # started as they are needed: one for a game in flight
        limits: dict[str, Any] = {"timeout": config.timeout_seconds, "max_retries": config.retries}
        self._client = openai.OpenAI(base_url=config.base_url, api_key=self._key or "none", **limits)

    def ask(self, model: str, messages: list[Message]) -> Future[str]:
        """It raises `InputError` where the opponent gave no reply."""
        return self._threads.submit(self._reply, model, messages)

    def _reply(self, model: str, messages: Any) -> str:
        config = self._config
        if not self._key:
            raise InputError(f"{model} was not asked: {config.key_variable} is not set")
        sampling: dict[str, Any] = config.model_dump(include={"temperature", "max_tokens"}, exclude_none=True)
        try:
            reply = self._client.chat.completions.create(model=model, messages=messages, **sampling)
        except Exception as error:  # a body that is no JSON raises the parser's own
            said = masked(error, config.key_variable)[:300]
            raise InputError(f"{model} at {config.base_url} gave no reply: {said}") from None
        try:
            if text := reply.choices[0].message.content.strip():
                return text.encode(errors="replace").decode()
        except (AttributeError, LookupError, TypeError):
            pass
        raise InputError(f"{model} at {config.base_url} gave an empty reply; check base_url and max_tokens")
