"""Starting, watching and ending child processes, and what a process needs to start and end quickly.

It knows nothing of jobs.
"""
