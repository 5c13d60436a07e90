"""KTO through TRL."""
