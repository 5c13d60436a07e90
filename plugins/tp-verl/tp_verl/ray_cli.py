"""The command ``ray`` of the job's script, and ``wait NODES``, which returns once that many nodes have joined.

It is run by its path, since the plugin may be in a snapshot and not installed.
"""

import sys
import time
from types import SimpleNamespace

import ray
from ray._private.node import Node
from ray.scripts import scripts

if sys.argv[1] == "wait":
    ray.init(log_to_driver=False, logging_level="ERROR")
    while sum(node["Alive"] for node in ray.nodes()) < int(sys.argv[2]):
        time.sleep(0.5)
else:
    # Ray 2.61 has no flag for either. The first asks the clouds' metadata addresses where it runs, even with the
    # dashboard and usage statistics off. The second listens on a fixed port. verl needs neither.
    for name in ("start_api_server", "start_ray_client_server"):
        getattr(Node, name)  # an error, should Ray rename it
        setattr(Node, name, lambda *_, **__: None)
    # Kept on the loopback address, Ray refuses a second node, though that one is on the same machine.
    scripts.ray_constants = SimpleNamespace(**vars(scripts.ray_constants) | {"ENABLE_RAY_CLUSTER": True})
    scripts.main()
