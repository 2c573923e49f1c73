include: _protocol.yaml
task: shear_aime25
dataset_name: aime25
