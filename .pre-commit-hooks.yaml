# A setup spans files, so these check the paths in `args`, not only the files that changed.
- id: zdoctor
  name: zdoctor check
  description: Find what will crash, hang or silently change a distributed PyTorch job.
  language: python
  entry: zdoctor check
  args: [.]
  pass_filenames: false
  files: &setups \.(py|json|ya?ml|sh|bash|sbatch|slurm|toml|txt)$

- id: zdoctor-fix
  name: zdoctor check --fix
  description: The same check, and apply the safe fixes to JSON and YAML files.
  language: python
  entry: zdoctor check --fix
  args: [.]
  pass_filenames: false
  files: *setups
