"""What tp knows of a model without loading it: its files, its shape, its weight map, and how ranks divide it.

It never imports torch.
"""
