include: _protocol.yaml
task: shear_livecodebench
class: !function shear_lmeval.harness.tasks.livecodebench.LiveCodeBenchTask
