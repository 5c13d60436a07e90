"""The Jinja templates of the scripts that Slurm runs."""
