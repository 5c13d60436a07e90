defaults:
  - ../../configs/base/rm.yaml
  - ../../configs/models/qwen2.5-1.5b.yaml
