finding: {file: ds_config.json, line_has: "train_micro"}
source:
  package: espnet
  file: espnet2/tasks/abs_task.py
  has: "batch[rank::world_size]"
not_run: ESPnet's trainer needs a speech corpus and dozens of packages
