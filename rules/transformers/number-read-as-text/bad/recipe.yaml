output_dir: out
max_steps: 2
learning_rate: 1e-4
