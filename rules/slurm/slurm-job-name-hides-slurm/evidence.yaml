finding: {file: run.sh, line_has: "job-name"}
source:
  package: lightning
  file: lightning/fabric/plugins/environments/slurm.py
  has: "in (\"bash\", \"interactive\")"
not_run: it needs a SLURM cluster
