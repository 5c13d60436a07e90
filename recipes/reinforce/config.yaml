# TextArena's games need the plugin tp-textarena.
model_name: Qwen/Qwen3-1.7B-Base

env_sampler:
  train:
    - id: ConnectFour-v0-train
      prompt_template: qwen3-zs
  eval:
    - id: ConnectFour-v0-train
      prompt_template: qwen3-zs
      fixed_opponent: random

replay_buffer:
  reward_transformations:
    final:
      role_advantage: {}
    step:
      format_reward: {reward: 0.0, penalty: -0.1}
      invalid_move_penalty: {reward: 0.0, penalty: -0.1}
    sampling:
      normalize_by_env: {z_score: true}
