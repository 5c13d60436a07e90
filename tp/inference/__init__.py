"""vLLM: its engines, requests and weight updates, in the trainer's ranks or in a separate pool.

Its config.py never imports torch.
"""
