# The sizes in config.json of the models in configs/models/, so that they can be planned before anything is downloaded.
# A name stands for the base and the instruction-tuned model alike.
# A model's own config.json always wins, and is fetched before a job is submitted.
meta-llama/Llama-3.1-8B: &llama
  model_type: llama
  num_hidden_layers: 32
  hidden_size: 4096
  intermediate_size: 14336
  num_attention_heads: 32
  num_key_value_heads: 8
  head_dim: 128
  vocab_size: 128256
  tie_word_embeddings: false
  max_position_embeddings: 131072
meta-llama/Llama-3.1-70B: &llama70
  <<: *llama
  num_hidden_layers: 80
  hidden_size: 8192
  intermediate_size: 28672
  num_attention_heads: 64
meta-llama/Llama-3.3-70B: *llama70
meta-llama/Llama-3.2-1B:
  <<: *llama
  num_hidden_layers: 16
  hidden_size: 2048
  intermediate_size: 8192
  head_dim: 64
  tie_word_embeddings: true
meta-llama/Llama-3.2-3B:
  <<: *llama
  num_hidden_layers: 28
  hidden_size: 3072
  intermediate_size: 8192
  num_attention_heads: 24
  tie_word_embeddings: true

HuggingFaceTB/SmolLM2-135M: &smol
  model_type: llama
  num_hidden_layers: 30
  hidden_size: 576
  intermediate_size: 1536
  num_attention_heads: 9
  num_key_value_heads: 3
  head_dim: 64
  vocab_size: 49152
  tie_word_embeddings: true
  max_position_embeddings: 8192
HuggingFaceTB/SmolLM2-360M:
  <<: *smol
  num_hidden_layers: 32
  hidden_size: 960
  intermediate_size: 2560
  num_attention_heads: 15
  num_key_value_heads: 5
HuggingFaceTB/SmolLM2-1.7B:
  <<: *smol
  num_hidden_layers: 24
  hidden_size: 2048
  intermediate_size: 8192
  num_attention_heads: 32
  num_key_value_heads: 32

Qwen/Qwen2.5-1.5B: &qwen2
  model_type: qwen2
  num_hidden_layers: 28
  hidden_size: 1536
  intermediate_size: 8960
  num_attention_heads: 12
  num_key_value_heads: 2
  head_dim: 128
  vocab_size: 151936
  tie_word_embeddings: true
  max_position_embeddings: 32768
Qwen/Qwen2.5-0.5B:
  <<: *qwen2
  num_hidden_layers: 24
  hidden_size: 896
  intermediate_size: 4864
  num_attention_heads: 14
  head_dim: 64
Qwen/Qwen2.5-3B:
  <<: *qwen2
  num_hidden_layers: 36
  hidden_size: 2048
  intermediate_size: 11008
  num_attention_heads: 16
Qwen/Qwen2.5-7B: &qwen2-large
  <<: *qwen2
  hidden_size: 3584
  intermediate_size: 18944
  num_attention_heads: 28
  num_key_value_heads: 4
  vocab_size: 152064
  tie_word_embeddings: false
Qwen/Qwen2.5-14B:
  <<: *qwen2-large
  num_hidden_layers: 48
  hidden_size: 5120
  intermediate_size: 13824
  num_attention_heads: 40
  num_key_value_heads: 8
Qwen/Qwen2.5-32B:
  <<: *qwen2-large
  num_hidden_layers: 64
  hidden_size: 5120
  intermediate_size: 27648
  num_attention_heads: 40
  num_key_value_heads: 8
Qwen/Qwen2.5-72B:
  <<: *qwen2-large
  num_hidden_layers: 80
  hidden_size: 8192
  intermediate_size: 29568
  num_attention_heads: 64
  num_key_value_heads: 8

Qwen/Qwen3-8B: &qwen3
  model_type: qwen3
  num_hidden_layers: 36
  hidden_size: 4096
  intermediate_size: 12288
  num_attention_heads: 32
  num_key_value_heads: 8
  head_dim: 128
  vocab_size: 151936
  tie_word_embeddings: false
  max_position_embeddings: 40960
Qwen/Qwen3-0.6B:
  <<: *qwen3
  num_hidden_layers: 28
  hidden_size: 1024
  intermediate_size: 3072
  num_attention_heads: 16
  tie_word_embeddings: true
Qwen/Qwen3-1.7B:
  <<: *qwen3
  num_hidden_layers: 28
  hidden_size: 2048
  intermediate_size: 6144
  num_attention_heads: 16
  tie_word_embeddings: true
Qwen/Qwen3-4B:
  <<: *qwen3
  hidden_size: 2560
  intermediate_size: 9728
  tie_word_embeddings: true
Qwen/Qwen3-14B:
  <<: *qwen3
  num_hidden_layers: 40
  hidden_size: 5120
  intermediate_size: 17408
  num_attention_heads: 40
Qwen/Qwen3-32B:
  <<: *qwen3
  num_hidden_layers: 64
  hidden_size: 5120
  intermediate_size: 25600
  num_attention_heads: 64
Qwen/Qwen3-30B-A3B:
  <<: *qwen3
  model_type: qwen3_moe
  num_hidden_layers: 48
  hidden_size: 2048
  intermediate_size: 6144
  num_key_value_heads: 4
  num_experts: 128
  num_experts_per_tok: 8
  moe_intermediate_size: 768
  norm_topk_prob: true
Qwen/Qwen3-235B-A22B:
  <<: *qwen3
  model_type: qwen3_moe
  num_hidden_layers: 94
  num_attention_heads: 64
  num_key_value_heads: 4
  num_experts: 128
  num_experts_per_tok: 8
  moe_intermediate_size: 1536
  norm_topk_prob: true

Qwen/Qwen3.5-9B: &qwen3-5
  model_type: qwen3_5
  num_hidden_layers: 32
  hidden_size: 4096
  intermediate_size: 12288
  num_attention_heads: 16
  num_key_value_heads: 4
  head_dim: 256
  vocab_size: 248320
  tie_word_embeddings: false
  max_position_embeddings: 262144
  rope_parameters: {partial_rotary_factor: 0.25}
  full_attention_interval: 4
  linear_num_key_heads: 16
  linear_num_value_heads: 32
  linear_key_head_dim: 128
  linear_value_head_dim: 128
  linear_conv_kernel_dim: 4
Qwen/Qwen3.5-0.8B: &qwen3-5-small
  <<: *qwen3-5
  num_hidden_layers: 24
  hidden_size: 1024
  intermediate_size: 3584
  num_attention_heads: 8
  num_key_value_heads: 2
  tie_word_embeddings: true
  linear_num_value_heads: 16
Qwen/Qwen3.5-2B:
  <<: *qwen3-5-small
  hidden_size: 2048
  intermediate_size: 6144
Qwen/Qwen3.5-4B:
  <<: *qwen3-5
  hidden_size: 2560
  intermediate_size: 9216
  tie_word_embeddings: true
Qwen/Qwen3.5-27B:
  <<: *qwen3-5
  num_hidden_layers: 64
  hidden_size: 5120
  intermediate_size: 17408
  num_attention_heads: 24
  linear_num_value_heads: 48
Qwen/Qwen3.5-35B-A3B: &qwen3-5-moe
  <<: *qwen3-5
  model_type: qwen3_5_moe
  num_hidden_layers: 40
  hidden_size: 2048
  num_key_value_heads: 2
  num_experts: 256
  num_experts_per_tok: 8
  moe_intermediate_size: 512
  shared_expert_intermediate_size: 512
Qwen/Qwen3.5-122B-A10B: &qwen3-5-moe-large
  <<: *qwen3-5-moe
  num_hidden_layers: 48
  hidden_size: 3072
  num_attention_heads: 32
  linear_num_value_heads: 64
  moe_intermediate_size: 1024
  shared_expert_intermediate_size: 1024
Qwen/Qwen3.5-397B-A17B:
  <<: *qwen3-5-moe-large
  num_hidden_layers: 60
  hidden_size: 4096
  num_experts: 512
  num_experts_per_tok: 10
Qwen/Qwen3.6-35B-A3B: *qwen3-5-moe # Not from its config.json: taken to be Qwen3.5's.

openai/gpt-oss-20b: &gpt-oss
  model_type: gpt_oss
  num_hidden_layers: 24
  hidden_size: 2880
  intermediate_size: 2880
  num_attention_heads: 64
  num_key_value_heads: 8
  num_local_experts: 32
  num_experts_per_tok: 4
  vocab_size: 201088
  max_position_embeddings: 131072
openai/gpt-oss-120b: # Not from its config.json: these are the defaults of transformers' class for it.
  <<: *gpt-oss
  num_hidden_layers: 36
  num_local_experts: 128

mistralai/Mistral-7B-Instruct-v0.3:
  model_type: mistral
  num_hidden_layers: 32
  hidden_size: 4096
  intermediate_size: 14336
  num_attention_heads: 32
  num_key_value_heads: 8
  sliding_window: null
  vocab_size: 32768
  max_position_embeddings: 32768

allenai/Olmo-3-7B: &olmo3 # Not from a whole config.json: the sizes are from quoted parts of it.
  model_type: olmo3
  num_hidden_layers: 32
  hidden_size: 4096
  intermediate_size: 11008
  num_attention_heads: 32
  num_key_value_heads: 32
  vocab_size: 100278
  max_position_embeddings: 65536
allenai/Olmo-3-32B: # Not from its config.json, and checked only against the size in its name.
  <<: *olmo3
  num_hidden_layers: 64
  hidden_size: 5120
  intermediate_size: 27648
  num_attention_heads: 40
  num_key_value_heads: 8

zai-org/GLM-4.5-Air:
  model_type: glm4_moe
  num_hidden_layers: 46
  hidden_size: 4096
  intermediate_size: 10944
  num_attention_heads: 96
  num_key_value_heads: 8
  head_dim: 128
  attention_bias: true
  n_routed_experts: 128
  num_experts_per_tok: 8
  moe_intermediate_size: 1408
  vocab_size: 151552
  max_position_embeddings: 131072

deepseek-ai/DeepSeek-V3: &deepseek
  model_type: deepseek_v3
  num_hidden_layers: 61
  hidden_size: 7168
  intermediate_size: 18432
  num_attention_heads: 128
  q_lora_rank: 1536
  kv_lora_rank: 512
  qk_nope_head_dim: 128
  qk_rope_head_dim: 64
  v_head_dim: 128
  n_routed_experts: 256
  num_experts_per_tok: 8
  moe_intermediate_size: 2048
  vocab_size: 129280
  max_position_embeddings: 163840
moonshotai/Moonlight-16B-A3B:
  <<: *deepseek
  num_hidden_layers: 27
  hidden_size: 2048
  intermediate_size: 11264
  num_attention_heads: 16
  q_lora_rank: null
  first_k_dense_replace: 1
  n_routed_experts: 64
  n_shared_experts: 2
  n_group: 1
  topk_group: 1
  num_experts_per_tok: 6
  moe_intermediate_size: 1408
  vocab_size: 163840
  max_position_embeddings: 8192
zai-org/GLM-4.7-Flash:
  <<: *deepseek
  model_type: glm4_moe_lite
  num_hidden_layers: 47
  hidden_size: 2048
  intermediate_size: 10240
  num_attention_heads: 20
  q_lora_rank: 768
  qk_nope_head_dim: 192
  v_head_dim: 256
  n_routed_experts: 64
  num_experts_per_tok: 4
  moe_intermediate_size: 1536
  vocab_size: 154880
  max_position_embeddings: 202752

google/gemma-4-31B: &gemma4 # Not from a whole config.json: the sizes are from quoted parts of it.
  model_type: gemma4
  num_hidden_layers: 60
  hidden_size: 5376
  intermediate_size: 21504
  num_attention_heads: 32
  num_key_value_heads: 16
  num_global_key_value_heads: 4
  attention_k_eq_v: true
  sliding_window: 1024
  hidden_size_per_layer_input: 0
  final_logit_softcapping: 30.0
  max_position_embeddings: 262144
google/gemma-4-26B-A4B:
  <<: *gemma4
  num_hidden_layers: 30
  hidden_size: 2816
  intermediate_size: 2112
  num_attention_heads: 16
  num_key_value_heads: 8
  num_global_key_value_heads: 2
  enable_moe_block: true
  num_experts: 128
  top_k_experts: 8
  moe_intermediate_size: 704
