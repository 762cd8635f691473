# A task of your own for lm-evaluation-harness. The path of its data starts from where the command is run.
task: capitals
dataset_path: json
dataset_kwargs:
  data_files:
    test: examples/tasks/capitals.jsonl
test_split: test
output_type: multiple_choice
doc_to_text: "The capital of {{country}} is"
doc_to_choice: cities
doc_to_target: answer
metric_list:
  - metric: acc
    aggregation: mean
    higher_is_better: true
