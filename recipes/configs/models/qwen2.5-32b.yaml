# Instruction-tuned. The base model has the same id without -Instruct.
policy:
  model_name: Qwen/Qwen2.5-32B-Instruct
