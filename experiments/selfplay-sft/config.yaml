# Teaches a 135M model the legal moves of Nim, and nothing of how to win. experiments/selfplay starts from it.
policy:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct
  tokenizer:
    chat_template: plain
  max_total_sequence_length: 32
  train_global_batch_size: 15
  optimizer:
    kwargs:
      lr: 1.0e-4
  megatron_cfg:
    scheduler:
      lr_warmup_iters: 3
      lr_decay_style: linear
data:
  train:
    data_path: moves.jsonl
sft:
  max_num_epochs: 20
checkpointing:
  save_period: 40
  metric_name: null
