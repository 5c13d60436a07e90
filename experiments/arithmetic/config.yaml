# The demo: a 135M model learns to add, in a few minutes on two CPU cores.
policy:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct
  max_total_sequence_length: 64
  optimizer:
    kwargs:
      lr: 1.0e-5
  generation:
    max_new_tokens: 12
data:
  train:
    data_path: train.jsonl
  validation:
    data_path: validation.jsonl
grpo:
  num_prompts_per_step: 4
  num_generations_per_prompt: 8
  max_num_steps: 10
  val_at_start: true
  val_period: 5
