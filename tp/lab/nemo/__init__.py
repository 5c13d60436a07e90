"""Turns a NeMo-RL config into an experiment.

A key that the method's schema declares is kept as it is, so a new key needs no entry here. These modules hold only
what NeMo-RL spells differently, and what it means to lose each of the rest.
"""
