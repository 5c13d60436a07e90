name: tp/ppo
aliases: [nemo-rl/ppo]
version: "1.0"
summary: Reinforcement learning from rewards, each token compared with a critic's estimate
runs_on: tp (Megatron-core, vLLM)
framework_versions: ["0.1"]
schema: tp.methods.ppo.config:PPOConfig
run: tp.methods.ppo.loop:run
objective: val/accuracy
maximize: true
usual:
  policy.optimizer.kwargs.lr: 5e-7 to 2e-6
  policy.max_total_sequence_length: 1024 to 32768
  policy.generation.max_new_tokens: 512 to 30000
  policy.generation.temperature: 0.7 to 1.2
  value.optimizer.kwargs.lr: 2e-6 to 2e-5
  ppo.num_prompts_per_step: 128 to 1024
  ppo.num_generations_per_prompt: 1 to 16
  ppo.max_num_steps: 100 to 2000
  ppo.max_num_epochs: 1 to 10
  ppo.ppo_epochs: 1 to 4
  ppo.policy_training_start_step: 0 to 50
  ppo.adv_estimator.gae_lambda: 0.95 to 1
  loss_fn.reference_policy_kl_penalty: 0 to 0.04
