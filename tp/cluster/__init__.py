"""Profiles and sites, a node's hardware, and all that is said to Slurm.

It never imports torch.
"""
