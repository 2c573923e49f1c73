include: _protocol.yaml
task: shear_olympiad
tag: olympiad
dataset_name: olympiad
