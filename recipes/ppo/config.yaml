defaults:
  - ../../configs/base/ppo_math_1B.yaml
  - ../../configs/models/qwen2.5-1.5b.yaml
