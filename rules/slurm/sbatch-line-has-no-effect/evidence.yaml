finding: {file: run.sh, line_has: "#SBATCH"}
not_run: it needs a SLURM cluster; sbatch's manual says where directives end
