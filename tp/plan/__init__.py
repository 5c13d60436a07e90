"""The planner: a job's parameters, memory and time, and the search for its parallel layout.

It never imports torch.
"""
