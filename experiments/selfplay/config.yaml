# A 135M model learns Nim by playing itself, on a CPU. Start it from experiments/selfplay-sft, as the README says.
model_name: HuggingFaceTB/SmolLM2-135M-Instruct
training_iterations: 25
evaluation_every_iterations: 25
evaluation_runs_per_env: 400

env_sampler:
  train:
    - &nim
      id: Nim-v0-train
      options: {game: {piles: [3, 4]}}
      prompt_template: template.py:PilesOnly
  eval:
    - <<: *nim
      fixed_opponent: random

learner:
  local_batch_size: 64
  learning_rate: 2.0e-4
  epochs: 1
  max_generation_len: 8
  lora_cfg: {lora_rank: 8, lora_alpha: 16}

replay_buffer:
  max_buffer_size: 128
  reward_transformations:
    final:
      role_advantage: {}
    step:
      invalid_move_penalty: {penalty: -0.1}
    sampling:
      normalize_by_env: {z_score: true}

vllm_config:
  temperature: 1.0
  top_p: 1.0
  max_model_len: 32
  max_loras: 1

policy:
  tokenizer:
    chat_template: plain
