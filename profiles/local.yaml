description: This machine, or the allocation from salloc; GPUs if there are any
scheduler: local
device: auto
