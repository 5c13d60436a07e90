name: custom/custom
version: "1.0"
summary: Your own commands, run once on each node
runs_on: the experiment's train.sh
schema: tp.methods.custom.config:CustomConfig
run: tp.methods.custom.loop:run
per_node: true
files: [train.sh]
flags: {model: model, train-data: train_data, validation-data: validation_data}
