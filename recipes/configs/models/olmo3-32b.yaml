# It thinks before it answers. Until it is downloaded, it is planned with sizes that are not from its config.json.
policy:
  model_name: allenai/Olmo-3-32B-Think
