finding: {file: train.yaml, line_has: "use_deepspeed"}
source:
  package: espnet
  file: espnet2/tasks/abs_task.py
  has: "only default trainer is compatible"
not_run: ESPnet's trainer needs a speech corpus and dozens of packages
