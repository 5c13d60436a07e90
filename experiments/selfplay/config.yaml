# A 135M model learns Nim by playing itself, on a CPU. Start it from experiments/selfplay-sft, as the README says.
model_name: HuggingFaceTB/SmolLM2-135M-Instruct
training_iterations: 16
evaluation_every_iterations: 16
evaluation_runs_per_env: 300

env_sampler:
  train:
    - &nim
      id: Nim-v0-train
      options: {game: {piles: [2, 3]}}
      prompt_template: template.py:PilesOnly
  eval:
    - <<: *nim
      fixed_opponent: random

learner:
  local_batch_size: 128
  learning_rate: 5.0e-4
  lr_scheduler_type: linear
  epochs: 1
  max_generation_len: 8
  lora_cfg: {lora_rank: 8, lora_alpha: 16}

replay_buffer:
  max_buffer_size: 192
  reward_transformations:
    final:
      role_advantage: {tau: 0.05}  # the first player can always win, and the run has only some hundred games
    step:
      invalid_move_penalty: {penalty: -1.0}  # or a player who is lost gives up by an invalid move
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
