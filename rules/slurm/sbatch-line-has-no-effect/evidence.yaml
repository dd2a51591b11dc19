finding: {file: run.sh, line_has: "#SBATCH"}
not_run: it needs a SLURM cluster; the sbatch manual documents where directives end
