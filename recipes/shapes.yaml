# The dimensions of the models in configs/models/, so that they can be planned before anything is downloaded.
# The keys are the fields of tp.extend.family.ModelShape. A name stands for the base and the instruction-tuned model alike.
# A model's own config.json always wins, and is fetched before a job is submitted.
meta-llama/Llama-3.1-8B: &llama
  {family: llama, layers: 32, hidden: 4096, ffn: 14336, heads: 32, kv_heads: 8, head_dim: 128, vocab: 128256,
   tied: false, max_positions: 131072}
meta-llama/Llama-3.1-70B: &llama70 {<<: *llama, layers: 80, hidden: 8192, ffn: 28672, heads: 64}
meta-llama/Llama-3.3-70B: *llama70
meta-llama/Llama-3.2-1B: {<<: *llama, layers: 16, hidden: 2048, ffn: 8192, head_dim: 64, tied: true}
meta-llama/Llama-3.2-3B: {<<: *llama, layers: 28, hidden: 3072, ffn: 8192, heads: 24, tied: true}

HuggingFaceTB/SmolLM2-135M: &smol
  {family: llama, layers: 30, hidden: 576, ffn: 1536, heads: 9, kv_heads: 3, head_dim: 64, vocab: 49152,
   tied: true, max_positions: 8192}
HuggingFaceTB/SmolLM2-360M: {<<: *smol, layers: 32, hidden: 960, ffn: 2560, heads: 15, kv_heads: 5}
HuggingFaceTB/SmolLM2-1.7B: {<<: *smol, layers: 24, hidden: 2048, ffn: 8192, heads: 32, kv_heads: 32}

Qwen/Qwen2.5-1.5B: &qwen2
  {family: qwen2, layers: 28, hidden: 1536, ffn: 8960, heads: 12, kv_heads: 2, head_dim: 128, vocab: 151936,
   tied: true, max_positions: 32768, qkv_bias: true}
Qwen/Qwen2.5-0.5B: {<<: *qwen2, layers: 24, hidden: 896, ffn: 4864, heads: 14, head_dim: 64}
Qwen/Qwen2.5-3B: {<<: *qwen2, layers: 36, hidden: 2048, ffn: 11008, heads: 16}
Qwen/Qwen2.5-7B: &qwen2-large {<<: *qwen2, hidden: 3584, ffn: 18944, heads: 28, kv_heads: 4, vocab: 152064, tied: false}
Qwen/Qwen2.5-14B: {<<: *qwen2-large, layers: 48, hidden: 5120, ffn: 13824, heads: 40, kv_heads: 8}
Qwen/Qwen2.5-32B: {<<: *qwen2-large, layers: 64, hidden: 5120, ffn: 27648, heads: 40, kv_heads: 8}
Qwen/Qwen2.5-72B: {<<: *qwen2-large, layers: 80, hidden: 8192, ffn: 29568, heads: 64, kv_heads: 8}

Qwen/Qwen3-8B: &qwen3
  {family: qwen3, layers: 36, hidden: 4096, ffn: 12288, heads: 32, kv_heads: 8, head_dim: 128, vocab: 151936,
   tied: false, max_positions: 40960, qk_norm: true}
Qwen/Qwen3-0.6B: {<<: *qwen3, layers: 28, hidden: 1024, ffn: 3072, heads: 16, tied: true}
Qwen/Qwen3-1.7B: {<<: *qwen3, layers: 28, hidden: 2048, ffn: 6144, heads: 16, tied: true}
Qwen/Qwen3-4B: {<<: *qwen3, hidden: 2560, ffn: 9728, tied: true}
Qwen/Qwen3-14B: {<<: *qwen3, layers: 40, hidden: 5120, ffn: 17408, heads: 40}
Qwen/Qwen3-32B: {<<: *qwen3, layers: 64, hidden: 5120, ffn: 25600, heads: 64}
Qwen/Qwen3-30B-A3B:
  {<<: *qwen3, family: qwen3_moe, layers: 48, hidden: 2048, ffn: 6144, kv_heads: 4,
   experts: {count: 128, active: 8, ffn: 768, renormalize: true}}
Qwen/Qwen3-235B-A22B:
  {<<: *qwen3, family: qwen3_moe, layers: 94, heads: 64, kv_heads: 4,
   experts: {count: 128, active: 8, ffn: 1536, renormalize: true}}

# Every `period`th layer has full attention, and the others linear attention.
Qwen/Qwen3.5-9B: &qwen3-5
  {family: qwen3_5, layers: 32, hidden: 4096, ffn: 12288, heads: 16, kv_heads: 4, head_dim: 256, vocab: 248320,
   vision: qwen,
   tied: false, max_positions: 262144, qk_norm: true, gated_attention: true, zero_centred_norms: true,
   vision: qwen, language_model: Qwen3_5ForCausalLM,
   delta_net: &net {period: 4, key_heads: 16, value_heads: 32, key_dim: 128, value_dim: 128, kernel: 4}}
Qwen/Qwen3.5-0.8B: &qwen3-5-small
  {<<: *qwen3-5, layers: 24, hidden: 1024, ffn: 3584, heads: 8, kv_heads: 2, tied: true,
   delta_net: {<<: *net, value_heads: 16}}
Qwen/Qwen3.5-2B: {<<: *qwen3-5-small, hidden: 2048, ffn: 6144}
Qwen/Qwen3.5-4B: {<<: *qwen3-5, hidden: 2560, ffn: 9216, tied: true}
Qwen/Qwen3.5-27B: {<<: *qwen3-5, layers: 64, hidden: 5120, ffn: 17408, heads: 24, delta_net: {<<: *net, value_heads: 48}}
