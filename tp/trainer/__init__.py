"""The Megatron-core trainer: models, packing, the optimizer step and checkpoints.

Its config.py never imports torch.
"""
