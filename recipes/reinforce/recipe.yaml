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
