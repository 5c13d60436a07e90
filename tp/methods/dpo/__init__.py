"""Direct preference optimization on pairs of responses."""
