"""What a model's code cannot do. With TP_TEST_IMAGE set to an Apptainer image, they also run in that."""

import os
import socket
import time
from contextlib import closing

import psutil
import pytest

from tp.sandbox.config import SandboxOptions
from tp.sandbox.session import Sandbox

IMAGE = os.environ.get("TP_TEST_IMAGE")


@pytest.fixture(params=["bubblewrap", "apptainer"] if IMAGE else ["bubblewrap"])
def run(request, bubblewrap, monkeypatch):
    if request.param == "apptainer":
        monkeypatch.setenv("TP_SANDBOX_IMAGE", IMAGE)

    def once(source, **options):
        with closing(Sandbox(SandboxOptions(**{"seconds": 30} | options))) as sandbox:
            return sandbox.run_program(source, "")

    return once


def test_an_ordinary_program_runs(run):
    result = run("import math, threading\nthreading.Thread(target=print, args=[math.isqrt(49)]).start()")
    assert (result.end, result.stdout) == ("exited", "7\n")


def test_it_reaches_no_server_on_this_machine(run):
    with socket.create_server(("127.0.0.1", 0)) as server:
        source = f"import socket\nsocket.create_connection({server.getsockname()}, 2)"
        assert run(source, sandbox="none").end == "exited"
        assert "ConnectionRefusedError" in (result := run(source)).stderr or "unreachable" in result.stderr


def test_it_reads_and_writes_none_of_the_jobs_files(run, tmp_path, monkeypatch):
    (secret := tmp_path / "answers.txt").write_text("42")
    monkeypatch.chdir(tmp_path)
    assert run(f"print(open({str(secret)!r}).read())", sandbox="none").stdout == "42\n"
    for path in (str(secret), secret.name):
        assert "FileNotFoundError" in run(f"open({path!r})").stderr
    assert run(f"import os\nos.makedirs({str(tmp_path)!r})\nopen({str(secret)!r}, 'w').write('0')").end == "exited"
    assert secret.read_text() == "42"


def test_a_folder_that_the_profile_mounts_is_read_only(run, tmp_path, monkeypatch):
    (file := tmp_path / "table.txt").write_text("42")
    monkeypatch.setenv("TP_SANDBOX_MOUNTS", str(tmp_path))
    result = run(f"print(open({str(file)!r}).read())\nopen({str(file)!r}, 'w')")
    assert (result.stdout, file.read_text()) == ("42\n", "42")
    assert "Read-only file system" in result.stderr


def test_it_has_none_of_the_jobs_variables_and_sees_no_other_process(run, monkeypatch):
    monkeypatch.setenv("TEST_TOKEN", "made up for this test")
    result = run("import os\nprint(os.environ, len([name for name in os.listdir('/proc') if name.isdigit()]))")
    assert "TEST_TOKEN" not in result.stdout
    assert result.stdout.split()[-1] == "2"


@pytest.mark.parametrize(
    ("source", "options", "end"),
    [
        ("while True: pass", {"seconds": 0.3}, "time"),
        ("import os, time\nos.close(1)\nos.close(2)\ntime.sleep(20)", {"seconds": 0.3}, "time"),
        ("for _ in range(10**5): print('x' * 100)", {"output_kib": 8}, "output"),
        (
            "import os, time\nfor _ in range(20):\n    os.fork() or time.sleep(20) or exit()\ntime.sleep(20)",
            {},
            "processes",
        ),
        (
            "import threading, time\nfor _ in range(6): threading.Timer(20, print).start()",
            {"processes": 4},
            "processes",
        ),
        (
            "import os, time\nos.fork(), os.fork()\nheld = b'x' * (60 << 20)\ntime.sleep(20)",
            {"memory_mib": 128},
            "memory",
        ),
    ],
    ids=["a loop", "a silent sleep", "output", "processes", "threads", "memory of several processes"],
)
def test_a_limit_ends_it(run, source, options, end):
    result = run(source, **options)
    assert result.end == end
    assert len(result.stdout) < 100_000


def test_one_process_cannot_pass_the_memory_limit(run):
    assert "MemoryError" in run("held = bytearray(200 << 20)", memory_mib=128).stderr


def test_files_count_as_memory(run):
    source = "import time\nfor n in range(20): open(str(n), 'wb').write(b'x' * (10 << 20))\ntime.sleep(20)"
    result = run(source, memory_mib=64)
    assert result.end == "memory" or "No space left" in result.stderr


@pytest.mark.parametrize("sandbox", ["auto", "none"])
def test_nothing_that_it_starts_outlives_it(run, sandbox):
    mark = f"sleep{time.time_ns()}"
    command = f"[sys.executable, '-c', 'import time; time.sleep(30)', {mark!r}]"
    source = f"import subprocess, sys\nsubprocess.Popen({command}, start_new_session=True)"
    assert run(source, sandbox=sandbox).end == "exited"
    assert not [one for one in psutil.process_iter(["cmdline"]) if mark in (one.info["cmdline"] or ())]
