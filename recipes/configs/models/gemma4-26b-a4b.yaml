# It needs the plugin tp-gemma. Memory goes by its 26B parameters, speed by the 4B that are active.
policy:
  model_name: google/gemma-4-26B-A4B-it
