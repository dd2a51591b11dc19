finding: {file: train.yaml, line_has: "batch_size"}
source:
  package: espnet
  file: espnet2/tasks/abs_task.py
  has: "must be equal or more than world_size"
not_run: ESPnet's trainer needs a speech corpus and dozens of packages
