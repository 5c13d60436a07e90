name: tp/dpo
aliases: [nemo-rl/dpo]
version: "1.0"
summary: Direct preference optimization on pairs of a chosen and a rejected response
framework_versions: ["0.1"]
schema: tp.methods.dpo.config:DPOConfig
run: tp.methods.dpo.loop:run
