# Gated: accept its licence on Hugging Face and run `hf auth login`.
policy:
  model_name: meta-llama/Llama-3.1-8B-Instruct
