include: _protocol.yaml
task: shear_demo
dataset_name: demo
generation_kwargs:
  until: []
  do_sample: false
  temperature: 0.0
  max_gen_toks: 384
