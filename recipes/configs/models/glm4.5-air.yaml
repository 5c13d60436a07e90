# A mixture of experts: memory goes by its 106B parameters, speed by the 12B that are active.
policy:
  model_name: zai-org/GLM-4.5-Air
