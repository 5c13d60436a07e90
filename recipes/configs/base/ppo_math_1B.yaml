# PPO on maths word problems, sized for a model of 1 to 2 billion parameters.
# `tp methods ppo` lists every key. Hardware settings belong in a profile.
ppo:
  num_prompts_per_step: 128
  num_generations_per_prompt: 4
  max_num_epochs: 4
  val_period: 10
  policy_training_start_step: 5
  adv_estimator:
    gae_lambda: 0.95

policy:
  model_name: Qwen/Qwen2.5-1.5B-Instruct
  max_total_sequence_length: 1024
  optimizer:
    kwargs:
      lr: 1.0e-6

value:
  optimizer:
    kwargs:
      lr: 1.0e-5

data:
  train:
    dataset_name: openai/gsm8k
    subset: main  # with another dataset_name, set it to null
  holdout: 0.03  # to validate on, unless you give validation data

rewards:
  - name: math
