finding: {file: run.sh, line_has: "torchrun"}
check: {gpus: 4}
source:
  package: torch
  file: torch/distributed/run.py
  has: "with the same arguments on all the nodes"
not_run: it needs a SLURM cluster
