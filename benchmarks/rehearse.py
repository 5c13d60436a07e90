"""Times `tp rehearse` of a GRPO example for two nodes of H200s. The targets are 2 minutes and 8 GiB.

Run it in the repository. Arguments go to the command, as in ``--model Qwen/Qwen3-8B``.
"""

import json
import subprocess
import sys
import time

TARGET_SECONDS, TARGET_GIB = 120, 8


def main() -> int:
    command = [sys.executable, "-m", "tp", "rehearse", "arithmetic", "--profile", "h200:16", "--json", *sys.argv[1:]]
    start = time.perf_counter()
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    seconds, memory = time.perf_counter() - start, report["checks"][-1]["figures"]["memory_gib"]
    print(f"tp rehearse: {seconds:.0f} s and {memory:.1f} GiB, for {len(report['checks'])} checks")
    return int(seconds > TARGET_SECONDS or memory > TARGET_GIB)


if __name__ == "__main__":
    sys.exit(main())
