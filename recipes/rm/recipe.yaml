name: tp/rm
aliases: [nemo-rl/rm]
version: "1.0"
summary: Trains a reward model on pairs of a chosen and a rejected response
framework_versions: ["0.1"]
schema: tp.methods.rm.config:RMConfig
run: tp.methods.rm.loop:run
usual:
  policy.optimizer.kwargs.lr: 2e-6 to 2e-5
  policy.max_total_sequence_length: 1024 to 8192
  policy.train_global_batch_size: 32 to 256
  rm.max_num_epochs: "1"
