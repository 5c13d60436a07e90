"""Puts the console together."""

import gzip
from hashlib import sha256
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path

from flask import Flask, Response, render_template, request, send_file
from werkzeug.exceptions import HTTPException, NotFound

from tp.cluster.durations import in_words
from tp.console import wording
from tp.console.guard import guard
from tp.console.index import RunIndex
from tp.console.matrix import Matrix, mount_grid
from tp.console.pages import Pages
from tp.errors import InputError

_YEAR = 365 * 86400


def create_app(runs: Path, lab: str, token: str) -> Flask:
    """Reads every run's records once, so that the first page need not wait for that."""
    app = Flask(__name__)
    # Flask escapes by a template's suffix, and .j2 is none of those that it knows.
    app.jinja_options = {"autoescape": True, "finalize": wording.unicode, "trim_blocks": True, "lstrip_blocks": True}
    app.jinja_env.filters |= {"setting": wording.setting_text, "number": wording.number_text, "duration": in_words}
    app.jinja_env.filters["measured"] = wording.measured_text
    plotly = f"/plotly-{version('plotly')}.js"
    app.jinja_env.globals |= {"lab": lab, "plotly": plotly, "store": sha256(bytes(runs)).hexdigest()[:12]}

    index = RunIndex(runs)
    grid = mount_grid(app)
    pages = Pages(index, Matrix(index))
    pages.route(app)
    grid.interpolate_index = lambda **parts: render_template("runs.j2", dash=parts, folder=runs)  # type: ignore[method-assign]
    app.add_url_rule("/", "runs", grid.index)
    script = str(files("plotly") / "package_data" / "plotly.min.js")
    app.add_url_rule(plotly, "plotly", lambda: send_file(script, max_age=_YEAR))

    guard(app, token, grid.csp_hashes())
    app.after_request(_economise)
    for kind in (HTTPException, InputError, OSError):
        app.register_error_handler(kind, _explain)
    pages.matrix.changes(0)
    return app


def _economise(response: Response) -> Response:
    """A tunnel may be slow. So what the browser has is not sent again, and the rest is compressed."""
    if response.status_code != 200 or response.direct_passthrough:
        return response
    if not response.cache_control.max_age:
        response.cache_control.private = response.cache_control.no_cache = True
        response.add_etag()
        response.make_conditional(request)
    if response.status_code == 200 and "gzip" in request.accept_encodings and (response.content_length or 0) > 2048:
        response.set_data(gzip.compress(response.get_data(), 1))
        response.content_encoding = "gzip"
    response.vary.add("Accept-Encoding")
    return response


def _explain(error: Exception) -> tuple[str | Response, int]:
    """As a page, or as plain text for a page's own requests, which show it in the place that it concerns."""
    status = 422
    text = str(error)
    if isinstance(error, HTTPException):
        status = error.code or 500
        text = error.description or ""
    if text == NotFound.description:
        text = "There is no such page."
    elif status == 500:
        text = "This could not be shown. The terminal where `tp console` runs has the details."
    if "text/html" in request.headers.get("Accept", ""):
        return render_template("problem.j2", text=text), status
    return Response(wording.unicode(text), mimetype="text/plain"), status
