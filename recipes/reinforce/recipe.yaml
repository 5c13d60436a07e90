name: tp/reinforce
aliases: [unstable/reinforce]
version: "1.0"
summary: Self-play in games of several turns, by REINFORCE on a LoRA adapter
runs_on: tp (Megatron-core, vLLM)
framework_versions: ["0.1"]
schema: tp.methods.reinforce.config:ReinforceConfig
run: tp.methods.reinforce.loop:run
objective: val/reward
maximize: true
flags: {model: model_name}
usual:
  training_iterations: 200 to 2000
  learner.learning_rate: 1e-6 to 1e-5
  learner.local_batch_size: 128 to 512
  learner.max_generation_len: 1024 to 4096
  vllm_config.temperature: 0.6 to 1.0
  vllm_config.max_model_len: 4096 to 16384
