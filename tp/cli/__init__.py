"""The command line: parse, call, print. One file holds one group of commands.

Only `tp.api` imports it, to show a job's progress as the commands do.
"""
