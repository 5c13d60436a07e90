"""The login node's side of a job: it checks, plans and snapshots an experiment, and queues it.

It never imports torch.
"""
