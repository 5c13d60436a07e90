"""One file a model family: how to read its config.json, and what its weights are called.

The login node reads these, so they never import torch.
"""
