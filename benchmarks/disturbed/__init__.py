"""A run that is disturbed many times, against one that is not."""
