"""tp against TRL on the same work. README.md has the method."""
