include: _protocol.yaml
task: shear_aime24
dataset_name: aime24
