"""Runs an experiment for two steps on this machine's CPU, on a shrunken random model.

`watch` is the command's side and imports no torch. It starts `stage`, which forks a process for each phase.
"""
