#!/bin/bash
# Runs once on each node, in a copy of this folder. What it prints is the job's log.
# After a time-out or a pre-emption it starts again, so go on from what you saved in $TUNEPLANE_OUT_DIR.
set -euo pipefail

echo "node $TUNEPLANE_NODE_RANK of $TUNEPLANE_CLUSTER_NUM_NODES, with $TUNEPLANE_CLUSTER_GPUS_PER_NODE device(s)"

# A script for torch would start like this:
#   torchrun --nnodes "$TUNEPLANE_CLUSTER_NUM_NODES" --nproc-per-node "$TUNEPLANE_CLUSTER_GPUS_PER_NODE" \
#       --node-rank "$TUNEPLANE_NODE_RANK" --master-addr "$TUNEPLANE_MASTER_ADDR" \
#       --master-port "$TUNEPLANE_MASTER_PORT" train.py --output "$TUNEPLANE_OUT_DIR"
python3 - <<'PYTHON'
import json
import os

from tp import report

with open(os.environ["TUNEPLANE_CONFIG"]) as file:
    steps = json.load(file).get("steps", 10)
report.init(total_steps=steps)
for step in range(1, steps + 1):
    report.log({"train/loss": 1 / step}, step=step)
report.finish()
PYTHON
