defaults:
  - ../../configs/base/distillation_math.yaml
  - ../../configs/models/qwen2.5-1.5b.yaml

rewards: []  # none is trained on; [math] would measure val/accuracy
