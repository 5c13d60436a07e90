description: Nodes of 8 NVIDIA H100
devices_per_node: 8
device_memory_gib: 80
gres: gpu:h100
cpus_per_device: 8
memory_per_device: 100G
time: 4h
