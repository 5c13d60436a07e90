# Give --model and --train-data on the command line, or model_name_or_path and data.train.data_path here.
learning_rate: 1.0e-6
num_generations: 8
rewards:
  - name: math
