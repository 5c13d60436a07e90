"""What can be known of a job before it runs: profiles, model shapes and the parallel layout.

It never imports torch.
"""
