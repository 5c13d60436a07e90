# Experts and linear attention: memory goes by its 35B parameters, speed by the 3B that are active.
policy:
  model_name: Qwen/Qwen3.5-35B-A3B
