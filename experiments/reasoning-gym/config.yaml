# A 135M model learns one of Reasoning Gym's tasks, on two CPU cores. It needs plugins/tp-reasoning-gym.
policy:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct
  max_total_sequence_length: 96
  optimizer:
    kwargs:
      lr: 1.0e-5
  generation:
    max_new_tokens: 16
environment:
  name: reasoning-gym/chain_sum
  options:
    config: {min_terms: 2, max_terms: 2, min_digits: 1, max_digits: 2}
    system_prompt: null
    answer_pattern: '-?\d+'   # the reply's last number; so small a model writes no tags
    partial_credit: false
data: null
rewards: []
grpo:
  num_prompts_per_step: 6
  num_generations_per_prompt: 6
  max_num_steps: 30
  val_period: 0
