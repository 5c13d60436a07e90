"""The built-in hardware profiles."""
