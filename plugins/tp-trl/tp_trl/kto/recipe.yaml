name: trl/kto
version: "1.0"
summary: Learning from single responses that are labelled good or bad
runs_on: TRL
framework: trl
framework_versions: ["1.20.0"]
schema: tp_trl.kto.config:KTOConfig
run: tp_trl.kto.loop:run
flags:
  model: model_name_or_path
  train-data: data.train.data_path
  validation-data: data.validation.data_path
usual:
  learning_rate: 5e-7 to 5e-6
  beta: 0.05 to 0.5
