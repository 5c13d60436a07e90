"""The job of `tp serve`: starts the server, says where it is once it answers, and ends it when told to."""

import os
import shutil
import socket
import sys
import time
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection

from tp.errors import Interrupted, JobError
from tp.node.placement import reserve_port
from tp.process.children import Child
from tp.results.export import write_model
from tp.results.tasks import Address, Serving
from tp.results.weights import Weights
from tp.runs.job import Job
from tp.runs.run import Run

_TOPOLOGY = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def run(job: Job) -> None:
    """The first rank's server takes all of the job's devices."""
    own = Run(job.dir)
    if job.rank == 0:
        _serve(job, own)
    while not job.stop_requested():
        time.sleep(1)
    if own.stop_request.exists():
        raise Interrupted  # at its time limit a server has done its work, and is not to be requeued


def _serve(job: Job, own: Run) -> None:
    task = Serving.of(job.dir)
    weights = Weights.of(task.subject)
    host = "127.0.0.1" if own.launch.local else os.environ["TP_FIRST_ADDR"]
    with ExitStack() as stack:
        folder = job.dir / "model" if weights.needs_writing else weights.folder
        if weights.needs_writing:
            folder.mkdir(exist_ok=True)
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            write_model(weights, folder)
        address = Address(host=host, port=stack.enter_context(_hold(host, task.port or 0)).getsockname()[1])
        command = [sys.executable, "-P", "-m", "tp.results.server", str(job.dir), str(folder), host, str(address.port)]
        server = Child(command, {name: value for name, value in os.environ.items() if name not in _TOPOLOGY})
        stack.callback(server.end)
        stack.callback((record := job.dir / "address.json").unlink, missing_ok=True)
        while not job.stop_requested():
            if server.ended(within=1):
                raise JobError(f"vLLM's server ended with status {server.returncode}; the log has its error")
            if not record.exists() and _healthy(address):
                address.write(record)
                print(f"serving {task.served_name} at http://{host}:{address.port}/v1")
        server.terminate()
        server.ended(within=20)


def _hold(host: str, port: int) -> socket.socket:
    try:
        return reserve_port(host, port)
    except OSError as error:
        raise JobError(f"cannot listen on {host}:{port}: {error.strerror}; choose another --port") from None


def _healthy(address: Address) -> bool:
    with suppress(OSError), closing(HTTPConnection(address.host, address.port, timeout=2)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False
