"""Who may ask. Every user of a login node can reach its loopback, and every web site can make a browser try."""

import re
from collections.abc import Sequence
from hmac import compare_digest
from urllib.parse import quote, urlencode

from flask import Flask, redirect, request
from werkzeug import Response

# Any port, since the near end of a tunnel may have another.
_LOOPBACK = re.compile(r"(?:localhost|127\.0\.0\.1|\[::1\])(?::(\d{1,5}))?", re.IGNORECASE)


def guard(app: Flask, token: str, script_hashes: Sequence[str]) -> None:
    """Covers every route, Dash's and the static files too."""
    headers = {
        "Content-Security-Policy": (
            f"default-src 'self'; script-src 'self' {' '.join(script_hashes)}; style-src 'self' 'unsafe-inline'; "
            "img-src 'self' data: blob:; font-src data:; base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
        ),
        "Cross-Origin-Resource-Policy": "same-origin",
        "Referrer-Policy": "no-referrer",
        "X-Content-Type-Options": "nosniff",
    }

    def right(given: str) -> bool:
        return compare_digest(given.encode(errors="replace"), token.encode())

    def admit() -> Response | None:
        host = _LOOPBACK.fullmatch(request.headers.get("Host", ""))
        if not host:
            return _refusal(403, "The console answers only as localhost. Use the ssh tunnel that `tp console` printed.")
        cookie = f"tp-console-{host[1] or 80}"  # browsers share cookies between ports, and so between consoles
        in_address = request.args.get("token", "")
        bearer = request.headers.get("Authorization", "")
        if not any(map(right, (in_address, request.cookies.get(cookie, ""), bearer.removeprefix("Bearer ")))):
            return _refusal(401, "The console needs its token. Open the whole address that `tp console` printed.")
        if request.method not in ("GET", "HEAD"):
            return _refusal(405, "The console only reads.", Allow="GET, HEAD")
        if not right(in_address) or "text/html" not in request.headers.get("Accept", ""):
            return None
        # The token leaves the address bar, so that a link or a screenshot can be passed on.
        query = urlencode([pair for pair in request.args.items(multi=True) if pair[0] != "token"])
        path = "/" + quote(request.path.lstrip("/"))
        response = redirect(f"{path}?{query}" if query else path)
        response.set_cookie(cookie, token, httponly=True, samesite="Lax")
        return response

    def harden(response: Response) -> Response:
        response.headers.update(headers)
        return response

    app.before_request_funcs.setdefault(None, []).insert(0, admit)  # ahead of Dash's own
    app.after_request(harden)


def _refusal(status: int, text: str, **headers: str) -> Response:
    return Response(text + "\n", status, headers, mimetype="text/plain")
