"""The built-in rewards, and the worker processes that run any reward.

It never imports torch.
"""
