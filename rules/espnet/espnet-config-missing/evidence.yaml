finding: {file: train.yaml, line_has: "use_deepspeed"}
source:
  package: espnet
  file: espnet2/train/deepspeed_trainer.py
  has: "json.load(open(trainer_options.deepspeed_config))"
not_run: ESPnet's trainer needs a speech corpus and dozens of packages
