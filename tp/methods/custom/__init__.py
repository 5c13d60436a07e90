"""A job that runs the experiment's own train.sh on each node. It imports no framework."""
