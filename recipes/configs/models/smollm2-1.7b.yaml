# Instruction-tuned. The base model has the same id without -Instruct.
policy:
  model_name: HuggingFaceTB/SmolLM2-1.7B-Instruct
