# Give --model and --train-data on the command line, or model_name_or_path and data.train.data_path here.
# A row has prompt, completion and label (true or false), or is a pair with chosen and rejected.
learning_rate: 1.0e-6
beta: 0.1
