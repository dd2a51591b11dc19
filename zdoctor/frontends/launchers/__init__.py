"""Shell and sbatch scripts: which programs they start, and how."""
