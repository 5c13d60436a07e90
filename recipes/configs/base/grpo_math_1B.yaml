# GRPO on maths word problems, sized for a model of 1 to 2 billion parameters.
# `tp methods grpo` lists every key. Hardware settings belong in a profile.
grpo:
  num_prompts_per_step: 32
  num_generations_per_prompt: 16
  max_num_epochs: 1
  val_period: 10

loss_fn:
  reference_policy_kl_penalty: 0.0

policy:
  model_name: Qwen/Qwen2.5-1.5B-Instruct
  max_total_sequence_length: 1024
  optimizer:
    kwargs:
      lr: 2.0e-6
  megatron_cfg:
    scheduler:
      lr_warmup_iters: 10

data:
  train:
    dataset_name: openai/gsm8k
    subset: main  # with another dataset_name, set it to null
  holdout: 0.03  # to validate on, unless you give validation data

rewards:
  - name: math
