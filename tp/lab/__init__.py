"""The folder that a researcher works in: experiments, lock files and snapshots.

It builds on config, extend and plan, and never imports torch.
"""
