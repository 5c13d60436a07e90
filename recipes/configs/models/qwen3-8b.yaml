# It thinks before it answers, unless policy.tokenizer.chat_template_kwargs has enable_thinking: false.
policy:
  model_name: Qwen/Qwen3-8B
