"""The compute node's side of a job: the supervisor, each rank, and the process in which the method runs.

Only selftest.py, the job of `tp doctor`, imports torch. A rank reaches its method through the registry.
"""
