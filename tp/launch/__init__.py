"""From a checked experiment to running ranks: sbatch scripts, submitit, and start-up on the node.

It never imports torch; a rank reaches its method through the registry.
"""
