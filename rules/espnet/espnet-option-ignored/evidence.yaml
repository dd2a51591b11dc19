finding: {file: train.yaml, line_has: "accum_grad"}
source:
  package: espnet
  file: espnet2/train/deepspeed_trainer.py
  has: "del kwargs"
not_run: ESPnet's trainer needs a speech corpus and dozens of packages
