# Experts and linear attention: memory goes by its 122B parameters, speed by the 10B that are active.
policy:
  model_name: Qwen/Qwen3.5-122B-A10B
