finding: {file: train.yaml, line_has: "use_tf32"}
source:
  package: espnet
  file: espnet2/tasks/abs_task.py
  has: "amp is not compatible with tf32"
not_run: ESPnet's trainer needs a speech corpus and dozens of packages
