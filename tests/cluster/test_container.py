"""A job on the private Slurm whose ranks have no Slurm commands, as in a container."""

import socket
import sys

import pytest


@pytest.mark.slow
@pytest.mark.slurm
def test_a_server_learns_its_address_without_scontrol(slurm, toy, tp, tiny_model, tmp_path):
    inside = tmp_path / "python"
    inside.write_text(f'#!/bin/sh\nPATH=/nowhere exec {sys.executable} "$@"\n')
    inside.chmod(0o755)
    toy.profile("box", inherits="cpu", python=str(inside), supervisor_python=sys.executable)
    with socket.create_server(("127.0.0.1", 0)) as other:  # so that the job ends before it loads vLLM
        port = other.getsockname()[1]
        err = tp("serve", tiny_model, "--profile", "box", "--port", port).err
    assert f"cannot listen on 127.0.0.1:{port}" in err
