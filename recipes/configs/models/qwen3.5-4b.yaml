# Most of its layers use linear attention.
policy:
  model_name: Qwen/Qwen3.5-4B
