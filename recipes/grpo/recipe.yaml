name: tp/grpo
aliases: [nemo-rl/grpo]
version: "1.1"
summary: Reinforcement learning from rewards, each sample compared with others for the same prompt
runs_on: tp (Megatron-core, vLLM)
framework_versions: ["0.1"]
schema: tp.methods.grpo.config:GRPOConfig
run: tp.methods.grpo.loop:run
objective: val/accuracy
maximize: true
