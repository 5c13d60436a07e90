# A 135M student learns to add from a teacher, with no reward. It is small enough for a CPU.
policy:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct
  max_total_sequence_length: 64
  optimizer:
    kwargs:
      lr: 2.0e-5
  generation:
    max_new_tokens: 12
teacher:
  model_name: HuggingFaceTB/SmolLM2-360M-Instruct
data:
  train:
    data_path: experiments/arithmetic/train.jsonl
  validation:
    data_path: experiments/arithmetic/validation.jsonl
distillation:
  num_prompts_per_step: 16
  max_num_steps: 10
  val_at_start: true
  val_period: 5
