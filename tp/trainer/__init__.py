"""The Megatron-core trainer: models, packing, the optimizer step and checkpoints.

It imports device and never rollout. Its config.py and families/ never import torch.
"""
