# DeepSeek-V3's architecture: memory goes by its 30B parameters, speed by the 3B that are active.
policy:
  model_name: zai-org/GLM-4.7-Flash
