group: shear_math
task:
  - shear_aime24
  - shear_aime25
  - shear_amc23
  - shear_gsm8k
  - shear_math500
  - shear_olympiad
# Each benchmark counts once. Weighted by size, GSM8K would be half of the score.
aggregate_metric_list:
  - metric: math_equal
    weight_by_size: false
  - metric: no_answer
    weight_by_size: false
metadata:
  version: 1.0
  average_every_column: true
