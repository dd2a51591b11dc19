finding: {file: train.yaml, line_has: "layer_drop_rate"}
source:
  package: espnet
  file: espnet2/train/trainer.py
  has: "find_unused_parameters=trainer_options.unused_parameters"
not_run: ESPnet's trainer needs a speech corpus and dozens of packages
