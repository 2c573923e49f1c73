# Stands in for the harness's aime24 to add our columns. A test holds every setting to the installed one.
# It has no tag: the stock tag still finds it, and naming that tag here would drop its other members.
task: aime24
class: !function shear_lmeval.harness.tasks.answers.StockAimeTask
dataset_path: Maxwell-Jia/AIME_2024
training_split: train
fewshot_split: train
test_split: train
output_type: generate_until
num_fewshot: 0
repeats: 1
doc_to_text: "Question: {{Problem}}\nAnswer:"
doc_to_target: "{{Answer}}"
generation_kwargs:
  until: ["Question:", "</s>", "<|im_end|>", "<|eot_id|>"]
  do_sample: false
  temperature: 0.0
  max_gen_toks: 32768
metadata:
  version: 0.0
