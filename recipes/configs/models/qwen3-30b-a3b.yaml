# A mixture of experts: memory goes by its 30B parameters, speed by the 3B that are active.
policy:
  model_name: Qwen/Qwen3-30B-A3B
