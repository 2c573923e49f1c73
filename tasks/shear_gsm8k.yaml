include: _protocol.yaml
task: shear_gsm8k
dataset_name: gsm8k
