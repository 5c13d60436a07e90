"""One episode's OpenAI-compatible endpoint. It listens on loopback, and has a key of its own."""

import hmac
import json
import secrets
from collections.abc import Callable, Sequence
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any

from tp.envs.calls import Reply
from tp.envs.chat_api import MODEL, BadRequest, ChatRequest


class Endpoint(ThreadingTCPServer):
    """``answer`` is called in a thread for each request, and waits for its replies."""

    daemon_threads = True
    request_queue_size = 1024

    def __init__(self, answer: Callable[[ChatRequest], Sequence[Reply]]) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answer = answer
        self.key = f"tp-{secrets.token_urlsafe(24)}"
        self.url = f"http://127.0.0.1:{self.server_address[1]}/v1"

    def handle_error(self, request: Any, client_address: Any) -> None:
        """An agent that hangs up is no news."""


class _Handler(BaseHTTPRequestHandler):
    server: Endpoint
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        if self._admits("/v1/models"):
            self._send_json(200, {"object": "list", "data": [{"id": MODEL, "object": "model", "owned_by": "tp"}]})

    def do_POST(self) -> None:
        if not self._admits("/v1/chat/completions"):
            return
        try:
            request = ChatRequest.read(self.rfile.read(int(self.headers.get("Content-Length", 0))))
        except BadRequest as error:
            self._refuse(400, str(error))
            return
        replies = self.server.answer(request)
        if request.stream:
            events = [*map(json.dumps, request.chunks(replies)), "[DONE]"]
            self._send(200, "text/event-stream", "".join(f"data: {event}\n\n" for event in events))
        else:
            self._send_json(200, request.response(replies))

    def log_message(self, format: str, *args: Any) -> None:
        """The job's log would get a line for each call."""

    def _admits(self, route: str) -> bool:
        given = self.headers.get("Authorization", "")
        if not hmac.compare_digest(given.encode(), f"Bearer {self.server.key}".encode()):
            self._refuse(401, "this is not the episode's key; take it from OPENAI_API_KEY")
        elif self.path.partition("?")[0].rstrip("/") != route:
            self._refuse(404, f"tp has no {self.path}; have the agent use /v1/chat/completions")
        else:
            return True
        return False

    def _refuse(self, status: int, message: str) -> None:
        self._send_json(status, {"error": {"message": message, "type": "invalid_request_error"}})

    def _send_json(self, status: int, body: dict[str, Any]) -> None:
        self._send(status, "application/json", json.dumps(body))

    def _send(self, status: int, kind: str, text: str) -> None:
        body = text.encode()
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        if status != 200:  # the request's body may be unread
            self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(body)
