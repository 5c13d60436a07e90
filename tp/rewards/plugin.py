"""Registers the built-in rewards."""
