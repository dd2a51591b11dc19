finding: {file: run.sh, line_has: "--master_port"}
check: {gpus: 4}
source:
  package: torch
  file: torch/distributed/run.py
  has: "f\"{args.master_addr}:{args.master_port}\""
not_run: it needs a SLURM cluster
