# A reward model on preference pairs, sized for an instruction-tuned model of 1 to 2 billion parameters.
# `tp methods rm` lists every key. Hardware settings belong in a profile.
rm:
  max_num_epochs: 1
  val_period: 50

policy:
  model_name: Qwen/Qwen2.5-1.5B-Instruct
  train_global_batch_size: 32
  max_total_sequence_length: 2048
  optimizer:
    kwargs:
      lr: 5.0e-6
  megatron_cfg:
    scheduler:
      lr_warmup_iters: 10
      lr_decay_style: cosine

data:
  train:
    dataset_name: trl-lib/ultrafeedback_binarized
  holdout: 0.02  # to validate on, unless you give validation data

checkpointing:
  save_period: 100
