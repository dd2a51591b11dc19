finding: {file: train.py, line_has: "num_generations"}
bad: {raises: "must be divisible by"}
good: {prints: "finished"}
