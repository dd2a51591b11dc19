finding: {file: run.sh, line_has: "ntasks-per-node"}
check: {gpus: 4}
source:
  package: torch
  file: torch/distributed/launcher/api.py
  has: "local_world_size=config.nproc_per_node"
not_run: it needs a SLURM cluster
