include: _protocol.yaml
task: shear_amc23
tag: amc23
dataset_name: amc23
