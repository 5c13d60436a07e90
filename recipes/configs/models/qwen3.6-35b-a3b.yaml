# Experts and linear attention. Until it is downloaded, it is planned with Qwen3.5-35B-A3B's sizes.
policy:
  model_name: Qwen/Qwen3.6-35B-A3B
