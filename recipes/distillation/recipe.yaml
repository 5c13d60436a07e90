name: tp/distillation
aliases: [nemo-rl/distillation]
version: "1.0"
summary: On-policy distillation, in which a teacher corrects each token that the student samples
runs_on: tp (Megatron-core, vLLM)
framework_versions: ["0.1"]
schema: tp.methods.distillation.config:DistillationConfig
run: tp.methods.distillation.loop:run
usual:
  policy.optimizer.kwargs.lr: 2e-6 to 2e-5
  policy.max_total_sequence_length: 1024 to 32768
  policy.generation.max_new_tokens: 512 to 30000
  policy.generation.temperature: 0.7 to 1
  distillation.num_prompts_per_step: 64 to 512
  distillation.num_generations_per_prompt: 1 to 4
  distillation.max_num_steps: 50 to 1000
  distillation.max_num_epochs: 1 to 10
  distillation.topk_logits_k: 16 to 128
