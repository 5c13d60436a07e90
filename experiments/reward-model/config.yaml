# A reward model of 135M parameters, small enough for a CPU: tp submit reward-model --profile local --train-data FILE
policy:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct
  train_global_batch_size: 16
  optimizer:
    kwargs:
      lr: 5.0e-5
data:
  train:
    dataset_name: trl-lib/ultrafeedback_binarized
  holdout: 0.1
rm:
  max_num_steps: 30
