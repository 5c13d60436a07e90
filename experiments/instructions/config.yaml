# SFT of a 135M model, small enough for a CPU: tp submit instructions --profile local --train-data FILE
policy:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct
  train_global_batch_size: 16
  optimizer:
    kwargs:
      lr: 5.0e-5
data:
  train:
    dataset_name: tatsu-lab/alpaca
  holdout: 0.1
sft:
  max_num_steps: 20
  val_at_start: true
