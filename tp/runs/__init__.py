"""The run directory, which is the only contract between a job and those who watch it.

Each file has one writer, records are replaced by rename, and logs only grow. It never imports torch.
"""
