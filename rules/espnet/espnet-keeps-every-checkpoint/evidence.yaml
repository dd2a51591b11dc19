finding: {file: train.yaml, line_has: "keep_nbest_models"}
source:
  package: espnet
  file: espnet2/train/deepspeed_trainer.py
  has: "model.save_checkpoint("
not_run: ESPnet's trainer needs a speech corpus and dozens of packages
