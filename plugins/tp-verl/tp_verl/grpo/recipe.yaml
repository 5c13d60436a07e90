name: verl/grpo
version: "1.1"
summary: verl's GRPO, with FSDP and vLLM on Ray
runs_on: verl
framework: verl
framework_versions: ["0.9.0"]
schema: tp_verl.config:VerlConfig
run: tp_verl.loop:run
per_node: true
objective: val/accuracy
maximize: true
flags:
  model: actor_rollout_ref.model.path
  train-data: data.train_files
  validation-data: data.val_files
usual:
  actor_rollout_ref.actor.optim.lr: 5e-7 to 5e-6
  actor_rollout_ref.rollout.n: 8 to 32
