# Stands in for the harness's aime25 to add our columns. A test holds every setting to the installed one.
# It has no tag: the stock tag still finds it, and naming that tag here would drop its other members.
task: aime25
class: !function shear_lmeval.harness.tasks.answers.StockAimeTask
dataset_path: math-ai/aime25
training_split: test
fewshot_split: test
test_split: test
output_type: generate_until
num_fewshot: 0
repeats: 1
doc_to_text: "Question: {{problem}}\nAnswer:"
doc_to_target: "{{answer}}"
generation_kwargs:
  until: ["Question:", "</s>", "<|im_end|>", "<|eot_id|>"]
  do_sample: false
  temperature: 0.0
  max_gen_toks: 32768
metadata:
  version: 0.0
