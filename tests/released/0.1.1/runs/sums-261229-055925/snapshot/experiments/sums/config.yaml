policy:
  model_name: model
  train_global_batch_size: 2
  optimizer: {kwargs: {lr: 1.0e-2}}
data:
  train: {data_path: sums.jsonl}
sft:
  max_num_steps: 4
checkpointing:
  save_period: 2
