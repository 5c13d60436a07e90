"""Who may ask, and what can be had."""

import json
import os
import re
import signal
import subprocess
import sys
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import psutil
import pytest

from tp.runs.metrics import MetricsWriter

PARTS = ("head", "restarts", "checkpoints", "phases", "samples", "log", "config", "script")


def everything(name):
    """Every address that tells of this run, where there is also one named ``other``."""
    compared = [f"/compare{part}?run={name}&run=other" for part in ("", "/head", "/differences", "/samples")]
    data = ["/api/runs", f"/api/curves?run={name}&metric=train/loss", f"/api/runs/{name}/hardware"]
    return [f"/runs/{name}", *(f"/runs/{name}/{part}" for part in PARTS), *compared, *data, "/sweeps"]


def test_every_route_needs_the_token(site):
    client = site.app.test_client()
    addresses = [re.sub("<.*?>", "log", rule.rule) for rule in site.app.url_map.iter_rules()]
    assert {"/", "/api/runs", "/static/log", "/grid/_dash-update-component"} <= set(addresses)
    for address in (*addresses, "/absent"):
        for method in ("GET", "POST", "OPTIONS"):
            assert client.open(address, method=method).status_code == 401, address
    for wrong in ("", site.token[:-1], site.token + "x", "é"):
        assert client.get("/", query_string={"token": wrong}).status_code == 401
    assert client.get(f"/api/runs?token={site.token}").status_code == 200


@pytest.mark.parametrize(
    ("host", "status"),
    [
        *((host, 200) for host in ("localhost", "127.0.0.1:9000", "[::1]:8050")),
        *((host, 403) for host in ("login.example:8050", "localhost.example", "127.0.0.1.example:80", "")),
    ],
)
def test_the_host_header(site, host, status):
    assert site.get("/api/runs", Host=host).status_code == status


def test_it_only_reads(site):
    site.add("ant", metrics={"train/loss": [1]})
    site.add("other", None)
    before = {path: path.stat().st_ctime_ns for path in site.folder.rglob("*")}
    assert {site.get(address).status_code for address in everything("ant")} == {200}
    for method in ("POST", "PUT", "DELETE"):
        assert site.app.test_client().open(f"/runs/ant?token={site.token}", method=method).status_code == 405
    assert {path: path.stat().st_ctime_ns for path in site.folder.rglob("*")} == before


def test_no_name_leads_outside(site, tmp_path):
    outside = site.add("outside").dir.rename(tmp_path / "outside")
    for name in ("..", "../outside", "%2e%2e%2foutside", str(outside), "sweeps", "%00"):
        for address in (f"/runs/{name}/log", f"/api/curves?run={name}", f"/sweeps/{name}", f"/static/{name}/run.json"):
            assert site.get(address).status_code in (404, 308), address
    assert site.get("/static/../guard.py").status_code == 404


@pytest.mark.parametrize(
    "name",
    [
        *("run.json", "config.json", "progress.json", "history.json", "metrics.jsonl", "job.log", "job.sbatch"),
        *("samples/step_1.jsonl", "nodes/n1.jsonl", "checkpoints/step_1/checkpoint.json", "evals/e.json"),
        "attempts/0/failure.0.json",
    ],
)
@pytest.mark.parametrize("kind", ["link", "pipe", "rubbish"])
def test_an_odd_file_is_neither_served_nor_breaks_a_page(site, tmp_path, name, kind):
    """The linked file would pass for each of them."""
    site.add("other")
    run = site.add("ant", "failed", metrics={"train/loss": [1]})
    fields = {"step": 1, "time": 1, "cpu_percent": 8642, "rank": 0, "node": "n", "message": "", "state": {}}
    fields |= {key: {"val/accuracy": 8642} for key in ("values", "latest", "metrics")}
    fields |= {"completion": "8642", "traceback": "8642", "train/loss": 8642}
    (private := tmp_path / "private").write_text(json.dumps(run.record.model_dump() | fields) + "\n")
    (file := run.dir / name).parent.mkdir(parents=True, exist_ok=True)
    file.unlink(missing_ok=True)
    if kind == "link":
        file.symlink_to(private)
    elif kind == "pipe":
        os.mkfifo(file)
    else:
        file.write_bytes(b'\xff\x00[1]\n[1]\n{"step": 1, "time": "x", "gpus": 3, "prompt": [{}], "reward": "x"}\n{"a')
    for address in everything("ant"):
        response = site.get(address)
        text = re.sub(r'"version":\d+|data-store="\w+"', "", response.text.replace(str(tmp_path), ""))
        assert "8642" not in text, address
        assert response.status_code == 200 or (response.status_code == 422 and file.name in text), address
    assert {row["id"] for row in site.get("/api/runs").json["rows"]} == {"ant", "other"}


def test_odd_names_and_values(site):
    site.add("other")
    run = site.add("a b#?%", config={"big": 10**30, "none": None, "list": [1, "é"]}, metrics={"train/loss": [10**30]})
    MetricsWriter(run.dir).log_samples(1, [{"completion": {"a": 1}, "reward": True}, {}])
    assert {site.get(address).status_code for address in everything("a%20b%23%3F%25")} == {200}
    run.dir.rename(site.folder / os.fsdecode(b"caf\xe9"))
    assert {site.get(address).status_code for address in everything("caf%5Cudce9")} == {200}


@pytest.mark.slow
def test_the_command_listens_on_loopback_with_a_new_token(lab, tp):
    command = [sys.executable, "-m", "tp", "console", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(line.strip() for line in server.stdout if "http" in line)
            port = int(re.fullmatch(r"http://127\.0\.0\.1:(\d+)/\?token=[\w-]{32}", url)[1])
            listening = [socket.laddr for socket in psutil.Process(server.pid).net_connections()]
            assert listening == [("127.0.0.1", port)]
            fetch = build_opener(ProxyHandler({})).open
            assert b"Search runs" in fetch(url).read()
            with pytest.raises(HTTPError, match="401"):
                fetch(url.partition("?")[0])
            assert tp("console", "--port", port) == (
                2,
                "",
                f"port {port} is in use; choose another, or leave --port out\n",
            )
        finally:
            server.send_signal(signal.SIGTERM)
        assert server.stderr.read() == ""


def test_the_command_says_how_to_install_the_extra(lab, tp, monkeypatch):
    monkeypatch.setitem(sys.modules, "waitress", None)
    code, _, message = tp("console")
    assert code == 2 and "pip install '.[console]'" in message
