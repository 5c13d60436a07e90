# Give --model and --train-data on the command line, or actor_rollout_ref.model.path and data.train_files here.
data:
  train_batch_size: 256
actor_rollout_ref:
  actor:
    optim:
      lr: 1.0e-6
  rollout:
    n: 8
