# This release has no sliding window.
policy:
  model_name: mistralai/Mistral-7B-Instruct-v0.3
