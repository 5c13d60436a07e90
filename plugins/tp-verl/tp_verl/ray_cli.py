"""The command ``ray`` of the job's script. It is run by its path, since the plugin may be only in a snapshot."""

import os
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ray._private.node import Node
from ray.scripts import scripts

_start = Node.__init__


def _start_and_tell(*args: Any, **kwargs: Any) -> None:
    """With --block, nothing else says when the node has joined."""
    _start(*args, **kwargs)
    Path(os.environ["TP_RAY_JOINED"]).touch()


if __name__ == "__main__":
    Node.__init__ = _start_and_tell
    # Ray 2.61 has no flag for either. The first asks the clouds' metadata addresses where it runs, even with the
    # dashboard and usage statistics off. The second listens on a fixed port. verl needs neither.
    for name in ("start_api_server", "start_ray_client_server"):
        getattr(Node, name)  # an error, should Ray rename it
        setattr(Node, name, lambda *_, **__: None)
    # Kept on the loopback address, Ray refuses a second node, though that one is on the same machine.
    scripts.ray_constants = SimpleNamespace(**vars(scripts.ray_constants) | {"ENABLE_RAY_CLUSTER": True})
    scripts.main()
