"""Runs code that a model wrote, with no network, none of the job's files or variables, and limits on what it takes."""
