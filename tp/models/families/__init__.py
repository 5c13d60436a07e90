"""One file or folder a model family: how its config.json becomes layers.

The login node reads these, so they never import torch.
"""
