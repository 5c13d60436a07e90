# A mixture of experts: memory goes by its 235B parameters, speed by the 22B that are active.
policy:
  model_name: Qwen/Qwen3-235B-A22B
