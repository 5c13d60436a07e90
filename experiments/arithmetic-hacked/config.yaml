# The demo with a flaw: a reward for brief replies outweighs the one for right answers.
defaults:
  - ../arithmetic/config.yaml
data:
  train:
    data_path: experiments/arithmetic/train.jsonl
  validation:
    data_path: experiments/arithmetic/validation.jsonl
rewards:
  - name: math
    weight: 0.1
  - name: brief.py:brief
grpo:
  num_prompts_per_step: 8
  max_num_steps: 15
checkpointing:
  enabled: false
