policy:
  model_name: experiments/sums/model
  max_total_sequence_length: 64
  generation: {max_new_tokens: 30, stop_token_ids: [10, 30, 50, 70, 90]}
  optimizer: {kwargs: {lr: 3.0e-2}}
data:
  train: {data_path: sums.jsonl}
rewards: [{name: vowels.py}]
grpo:
  partial_rollouts: {enabled: true}
  num_prompts_per_step: 2
  num_generations_per_prompt: 4
  max_num_steps: 4
  samples_to_log: 0
checkpointing:
  save_period: 2
