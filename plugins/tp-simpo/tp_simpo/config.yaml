policy:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct
  optimizer:
    kwargs:
      lr: 1.0e-6

data:
  train:
    dataset_name: trl-lib/ultrafeedback_binarized
  holdout: 0.02  # to validate on, unless you give validation data
