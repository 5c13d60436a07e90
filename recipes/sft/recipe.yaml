name: tp/sft
aliases: [nemo-rl/sft]
version: "1.0"
summary: Supervised fine-tuning on the assistant's turns of conversations
framework_versions: ["0.1"]
schema: tp.methods.sft.config:SFTConfig
run: tp.methods.sft.loop:run
