include: _protocol.yaml
task: shear_custom
class: !function shear_lmeval.harness.tasks.answers.CustomTask
