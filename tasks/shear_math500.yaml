include: _protocol.yaml
task: shear_math500
tag: math500
dataset_name: math500
