finding: {file: run.sh, line_has: "python"}
source:
  package: espnet
  file: espnet2/train/distributed_utils.py
  has: "int(os.environ[\"OMP_NUM_THREADS\"])"
not_run: ESPnet's trainer needs a speech corpus and dozens of packages
