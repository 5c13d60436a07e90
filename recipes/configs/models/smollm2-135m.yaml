# Instruction-tuned. The base model has the same id without -Instruct.
policy:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct
