finding: {file: run.sh, line_has: "--hostfile"}
check: {gpus: null}
source:
  package: deepspeed
  file: deepspeed/launcher/runner.py
  has: "Unable to find hostfile, will proceed with training"
not_run: it needs two nodes
