"""What the login node finds out about a job beyond its config: from the model's files, the data and the user's code.

It loads no torch. The rewards and the environment run in child processes.
"""
