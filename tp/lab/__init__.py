"""The folder that a researcher works in: experiments, lock files and snapshots.

It never imports torch.
"""
