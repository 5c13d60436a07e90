"""`tp console`."""

import errno
import getpass
import logging
import secrets
import socket
import sys
from pathlib import Path

import click

from tp.cli.terminal import json_option, plain, print_json
from tp.errors import InputError
from tp.lab.lab import Lab

_USUAL_PORTS = range(8050, 8100)


@click.command()
@click.argument("folder", required=False, type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--port", type=click.IntRange(0, 65535), help="By default the first free one from 8050; 0 is any.")
@json_option
def console(folder: Path | None, port: int | None, as_json: bool) -> None:
    """Serve a web page that shows and compares the lab's runs.

    FOLDER is a folder of runs, or one run's, in place of the lab's.

    It listens on loopback only, and needs the token in the address that it prints. Reach it through an ssh tunnel.
    """
    runs, title = _served(folder)
    try:
        from waitress import serve

        from tp.console.app import create_app
    except ModuleNotFoundError as error:
        fix = "run `pip install '.[console]'` in tp's source folder"
        raise InputError(f"the console needs {error.name}, which is not installed; {fix}") from None
    token = secrets.token_urlsafe(24)
    with _listen(port) as listener:
        app = create_app(runs, title, token)
        port = listener.getsockname()[1]
        url = f"http://127.0.0.1:{port}/?token={token}"
        tunnel = f"ssh -N -L {port}:127.0.0.1:{port} {getpass.getuser()}@{socket.gethostname()}"
        if as_json:
            print_json({"url": url, "port": port, "token": token, "tunnel": tunnel})
        else:
            click.echo(plain(f"Serving {runs}; Ctrl-C ends it.\nOn your own machine, run\n  {tunnel}"))
            click.echo(f"and open\n  {url}")
        sys.stdout.flush()
        logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # it warns whenever a request has to wait
        serve(app, sockets=[listener], threads=8, max_request_body_size=1 << 16, _quiet=True)


def _served(folder: Path | None) -> tuple[Path, str]:
    """The folder of runs, and the pages' title."""
    if folder is None:
        lab = Lab.of_runs()
        return lab.runs, lab.name
    folder = folder.resolve()
    for runs in (folder.parent if (folder / "run.json").exists() else folder, folder / "runs"):
        if any(runs.glob("*/run.json")):
            return runs, folder.name
    raise InputError(f"{folder} holds no run; name a run's folder, or the one above it")


def _listen(port: int | None) -> socket.socket:
    candidates = (*_USUAL_PORTS, 0) if port is None else (port,)
    for candidate in candidates:
        try:
            return socket.create_server(("127.0.0.1", candidate))
        except OSError as error:
            reason = "is in use" if error.errno == errno.EADDRINUSE else "may not be used"
    raise InputError(f"port {candidate} {reason}; choose another, or leave --port out")
