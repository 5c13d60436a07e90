"""The training methods, one folder each, and the frame of steps, validation and checkpoints that they share.

A method's config.py never imports torch. Its loop.py is written against the trainer and the sampler.
"""
