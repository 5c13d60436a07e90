"""Files become conversations, and conversations become tokens.

It never imports torch, so the login node reads data with the code that the job uses.
"""
