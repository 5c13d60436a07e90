"""Using what a run made: export, evaluation and serving. Each can be a job of its own, which has no experiment.

tasks.py and settings.py run on the login node and never import torch. The others run in the job.
"""
