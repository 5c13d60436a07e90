"""Training from a script or a notebook: a dict becomes an experiment, and is submitted as any other is.

It may import whatever the commands do, and so never torch.
"""
