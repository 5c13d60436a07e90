"""vLLM's OpenAI-compatible server behind a key: ``python -m tp.results.server RUN_DIR MODEL HOST PORT``."""

import asyncio
import os
import sys
from collections.abc import Awaitable, Callable, MutableMapping
from hashlib import sha256
from hmac import compare_digest
from pathlib import Path
from typing import Any

from tp.device import vllm as platform
from tp.models.shapes import read_shape
from tp.process import gc_tuning
from tp.results.tasks import Serving, Subject
from tp.runs.run import Run

_DIGEST = "TP_SERVE_DIGEST"
_CPU_LENGTH = 4096


class RequireKey:
    """vLLM's own key leaves some routes open, and one of them generates text. This leaves only /health."""

    def __init__(self, app: Callable[..., Awaitable[None]]) -> None:
        self._app = app
        self._digest = os.environ[_DIGEST]

    async def __call__(self, scope: MutableMapping[str, Any], receive: Any, send: Any) -> None:
        scheme, _, key = dict(scope.get("headers", ())).get(b"authorization", b"").partition(b" ")
        known = scheme.lower() == b"bearer" and compare_digest(sha256(key).hexdigest(), self._digest)
        if known or scope["type"] == "lifespan" or (scope["type"], scope["path"]) == ("http", "/health"):
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close", "code": 1008})
        else:
            headers = [(b"content-type", b"application/json"), (b"www-authenticate", b"Bearer")]
            await send({"type": "http.response.start", "status": 401, "headers": headers})
            await send({"type": "http.response.body", "body": b'{"error": "send the key that tp serve printed"}'})


def _template_arguments(subject: Subject) -> Any:
    """Those that the run was trained with."""
    if subject.run is None:
        return None
    config, _ = subject.training()
    return config.policy.tokenizer.chat_template_kwargs


def main(run_dir: str, model: str, host: str, port: str) -> None:
    gc_tuning.spare_imports()
    task = Serving.of(Path(run_dir))
    launch = Run(Path(run_dir)).launch
    shape = read_shape(Path(model))
    os.environ[_DIGEST] = task.key_digest
    # -1 lets vLLM take the longest that fits in the GPUs' memory.
    length = task.length or (-1 if launch.device == "cuda" else min(_CPU_LENGTH, shape.max_positions))
    options = platform.engine_options(launch.device, Path(model), shape, length, ranks=launch.devices)
    from vllm.entrypoints.launchers.api_server.entry import run_server
    from vllm.entrypoints.launchers.cli_args import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    arguments = make_arg_parser(FlexibleArgumentParser()).parse_args([])
    vars(arguments).update(
        options,
        model=model,
        served_model_name=[task.served_name],
        host=host,
        port=int(port),
        dtype="auto" if launch.device == "cuda" else "float32",
        default_chat_template_kwargs=_template_arguments(task.subject),
        middleware=["tp.results.server.RequireKey"],
    )
    asyncio.run(run_server(arguments))


if __name__ == "__main__":
    main(*sys.argv[1:])
