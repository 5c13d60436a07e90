"""Turns layers of YAML into one validated config that remembers where each value came from.

It knows no method and no hardware, and never imports torch.
"""
