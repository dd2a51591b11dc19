"""The launcher frontend: which programs a shell or sbatch script starts, and how."""
