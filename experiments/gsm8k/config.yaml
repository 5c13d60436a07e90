# GRPO on grade-school maths, sized for one node: tp submit gsm8k --profile h200:8
defaults:
  - ../../configs/base/grpo_math_1B.yaml
  - ../../configs/models/qwen3-1.7b.yaml
grpo:
  num_prompts_per_step: 64
  max_num_epochs: 2
  val_at_start: true
policy:
  tokenizer:
    chat_template_kwargs:
      enable_thinking: false
  sequence_packing:
    train_mb_tokens: 16384
data:
  default:
    prompt_template: "{}\n\nWork step by step, and put the final answer in \\boxed{{}}."
