description: CPU ranks under Slurm, for small models and for trying a job
device: cpu
devices_per_node: 8
cpus_per_device: 2
memory_per_device: 6G
time: 4h
