# Three layers in four have a window of 4,096 tokens.
policy:
  model_name: allenai/Olmo-3-7B-Instruct
