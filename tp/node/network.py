"""What a rank needs to reach its peers: the right network interface, and enough open files."""

import ipaddress
import resource
import socket
from collections.abc import Iterable
from contextlib import suppress

import psutil

from tp.errors import JobError

_FILES_A_PEER = 5
"""A gloo group has a socket to every peer. A rank is in up to four groups of all ranks, and the first has the store."""
_OTHER_FILES = 512


def interface_towards(hosts: Iterable[str]) -> tuple[str, str] | None:
    """The name and the address of the interface that leads to the first of these hosts that is not behind loopback.

    gloo would bind whatever this node's name resolves to, which is 127.0.1.1 on many. On such a node its own name
    tells nothing, so give two hosts.
    """
    for host in hosts:
        with suppress(OSError):
            family, kind, _, _, target = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
            with socket.socket(family, kind) as probe:
                probe.connect(target)  # which picks a route, and sends nothing
                address = probe.getsockname()[0]
            if ipaddress.ip_address(address).is_loopback:
                continue
            for name, entries in psutil.net_if_addrs().items():
                if any(entry.address == address for entry in entries):
                    return name, address
    return None


def allow_open_files(ranks: int) -> None:
    """Raises the soft limit, usually 1,024, to the hard one. Child processes inherit that."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = _FILES_A_PEER * ranks + _OTHER_FILES
    if hard != resource.RLIM_INFINITY and hard < needed:
        raise JobError(
            f"a job of {ranks} ranks needs {needed} open files in each, and this node allows {hard} (ulimit -Hn); "
            "add --propagate=NONE to the profile's srun, or ask for a higher limit"
        )
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
