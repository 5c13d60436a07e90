# Its experts are published in MXFP4. tp trains and exports them in bfloat16, at four times the size.
policy:
  model_name: openai/gpt-oss-20b
