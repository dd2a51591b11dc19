finding: {file: train.yaml, line_has: "use_deepspeed"}
check: {gpus: null}
source:
  package: espnet
  file: espnet2/tasks/abs_task.py
  has: "Switch back to the normal trainer"
not_run: ESPnet's trainer needs a speech corpus and dozens of packages
