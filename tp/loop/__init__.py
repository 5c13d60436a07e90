"""The training loop that methods share: the data position, validation, checkpoints and metrics.

Its config.py never imports torch.
"""
