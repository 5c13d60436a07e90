# Its tokenizer is code, which tp does not run. Set policy.tokenizer.name to a folder with its tokenizer.json.
policy:
  model_name: moonshotai/Moonlight-16B-A3B-Instruct
