# It needs the plugin tp-gemma.
policy:
  model_name: google/gemma-4-31B-it
