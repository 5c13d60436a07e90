# The demo's task by PPO, small enough for a CPU. Each prompt gets one response, so only the critic gives a baseline.
policy:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct
  max_total_sequence_length: 64
  optimizer:
    kwargs:
      lr: 1.0e-5
  generation:
    max_new_tokens: 12
value:
  optimizer:
    kwargs:
      lr: 5.0e-5
data:
  train:
    data_path: experiments/arithmetic/train.jsonl
  validation:
    data_path: experiments/arithmetic/validation.jsonl
ppo:
  num_prompts_per_step: 32
  policy_training_start_step: 2
  max_num_steps: 15
  max_num_epochs: 2
  val_at_start: true
  val_period: 5
