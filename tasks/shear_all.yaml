group: shear_all
task:
  - shear_math
  - shear_gpqa_diamond
  - shear_livecodebench
metadata:
  version: 1.0
