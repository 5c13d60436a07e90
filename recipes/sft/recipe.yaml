name: tp/sft
aliases: [nemo-rl/sft]
version: "1.1"
summary: Supervised fine-tuning on the assistant's turns of conversations
framework_versions: ["0.1"]
schema: tp.methods.sft.config:SFTConfig
run: tp.methods.sft.loop:run
usual:
  policy.optimizer.kwargs.lr: 5e-6 to 5e-5
  policy.max_total_sequence_length: 2048 to 32768
  policy.train_global_batch_size: 32 to 256
  sft.max_num_epochs: 1 to 3
