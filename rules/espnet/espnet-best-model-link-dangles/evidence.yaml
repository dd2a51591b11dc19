finding: {file: train.yaml, line_has: "keep_nbest_models"}
source:
  package: espnet
  file: espnet2/main_funcs/average_nbest_models.py
  has: 'op = output_dir / f"{e}epoch.pth"'
not_run: ESPnet's trainer needs a speech corpus and dozens of packages
