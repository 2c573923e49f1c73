# The papers' protocol: zero-shot, greedy, and no stop string but the end token.
class: !function shear_lmeval.harness.tasks.answers.AnswerTask
output_type: generate_until
num_fewshot: 0
generation_kwargs:
  until: []
  do_sample: false
  temperature: 0.0
  max_gen_toks: 16000
metadata:
  version: 1.0
