model_name: experiments/sums/model
training_iterations: 4
games_to_log: 0
env_sampler:
  train:
    - {id: "common/environments/duel.py:Duel", prompt_template: plain}
model_sampler: {type: asynchronous, k: 2}
learner:
  num_gpus: null
  local_batch_size: 6
  learning_rate: 1.0e-2
  max_generation_len: 3
  lora_cfg: {lora_rank: 2, target_modules: [up_proj]}
replay_buffer:
  reward_transformations:
    final: {role_advantage: {tau: 0.1}}
vllm_config: {max_model_len: 64, max_loras: 2}
environment: {reproducible: true}
checkpointing: {save_period: 2, keep_top_k: null}
