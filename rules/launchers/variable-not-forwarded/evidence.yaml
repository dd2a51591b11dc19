finding: {file: run.sh, line_has: "HF_HOME"}
check: {gpus: 4}
source:
  package: deepspeed
  file: deepspeed/launcher/runner.py
  has: "var.startswith(name) for name in exports"
not_run: it needs two nodes
