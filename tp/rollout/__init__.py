"""The vLLM sampler: sampling, and weight updates from the trainer.

It imports device and never the trainer. Its config.py never imports torch.
"""
