finding: {file: ds_config.json, line_has: "bf16"}
source:
  package: espnet
  file: espnet2/train/deepspeed_trainer.py
  has: "if \"bf16\" in deepspeed_config:"
not_run: ESPnet's trainer needs a speech corpus and dozens of packages
