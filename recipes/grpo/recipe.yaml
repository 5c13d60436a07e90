name: tp/grpo
aliases: [nemo-rl/grpo]
version: "1.2"
summary: Reinforcement learning from rewards, each sample compared with others for the same prompt
runs_on: tp (Megatron-core, vLLM)
framework_versions: ["0.1"]
schema: tp.methods.grpo.config:GRPOConfig
run: tp.methods.grpo.loop:run
objective: val/accuracy
maximize: true
usual:
  policy.optimizer.kwargs.lr: 5e-7 to 5e-6
  policy.max_total_sequence_length: 1024 to 32768
  policy.generation.max_new_tokens: 512 to 30000
  policy.generation.temperature: 0.7 to 1.2
  grpo.num_prompts_per_step: 32 to 512
  grpo.num_generations_per_prompt: 8 to 32
  grpo.max_num_steps: 100 to 2000
  grpo.max_num_epochs: 1 to 10
  loss_fn.reference_policy_kl_penalty: 0 to 0.04
