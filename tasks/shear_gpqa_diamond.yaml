include: _protocol.yaml
task: shear_gpqa_diamond
tag: gpqa_diamond
dataset_name: gpqa_diamond
