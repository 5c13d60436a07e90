# On-policy distillation on maths word problems, sized for a student of 1 to 2 billion parameters.
# `tp methods distillation` lists every key. Hardware settings belong in a profile.
distillation:
  num_prompts_per_step: 128
  max_num_epochs: 2
  val_period: 10
  topk_logits_k: 64

teacher:
  model_name: Qwen/Qwen2.5-7B-Instruct  # it needs the student's tokenizer

policy:
  model_name: Qwen/Qwen2.5-1.5B-Instruct
  max_total_sequence_length: 1024
  optimizer:
    kwargs:
      lr: 1.0e-5
  megatron_cfg:
    scheduler:
      lr_warmup_iters: 10

data:
  train:
    dataset_name: openai/gsm8k
    subset: main  # with another dataset_name, set it to null
  holdout: 0.03  # to validate on, unless you give validation data
