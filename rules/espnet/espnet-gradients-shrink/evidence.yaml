finding: {file: ds_config.json, line_has: '"optimizer"'}
source:
  package: espnet
  file: espnet2/train/deepspeed_trainer.py
  has: "loss = loss / weight * dist.get_world_size()"
not_run: ESPnet's trainer needs a speech corpus and dozens of packages
