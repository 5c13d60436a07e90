# DPO of a 135M model, small enough for a CPU: tp submit preferences --profile local --train-data FILE
policy:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct
  train_global_batch_size: 8
  optimizer:
    kwargs:
      lr: 5.0e-6
data:
  train:
    dataset_name: trl-lib/ultrafeedback_binarized
  holdout: 0.1
dpo:
  reference_policy_kl_penalty: 0.1
  max_num_steps: 20
