finding: {file: ds_config.json, line_has: "stage"}
source:
  package: espnet
  file: espnet2/main_funcs/average_nbest_models.py
  has: "mp_rank_00_model_states.pt"
not_run: ESPnet's trainer needs a speech corpus and dozens of packages
