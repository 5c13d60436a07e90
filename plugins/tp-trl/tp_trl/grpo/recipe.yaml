name: trl/grpo
version: "1.0"
summary: TRL's GRPO, with tp's rewards
runs_on: TRL
framework: trl
framework_versions: ["1.20.0"]
schema: tp_trl.grpo.config:GRPOConfig
run: tp_trl.grpo.loop:run
flags:
  model: model_name_or_path
  train-data: data.train.data_path
  validation-data: data.validation.data_path
objective: val/reward
maximize: true
usual:
  learning_rate: 5e-7 to 5e-6
  num_generations: 8 to 32
  beta: 0 to 0.04
