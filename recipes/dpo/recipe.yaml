name: tp/dpo
aliases: [nemo-rl/dpo]
version: "1.1"
summary: Direct preference optimization on pairs of a chosen and a rejected response
framework_versions: ["0.1"]
schema: tp.methods.dpo.config:DPOConfig
run: tp.methods.dpo.loop:run
usual:
  policy.optimizer.kwargs.lr: 3e-7 to 5e-6
  policy.max_total_sequence_length: 1024 to 8192
  policy.train_global_batch_size: 32 to 256
  dpo.max_num_epochs: 1 to 2
  dpo.reference_policy_kl_penalty: 0.01 to 0.5
  dpo.sft_loss_weight: 0 to 1
