finding: {file: train.py, line_has: "save_hyper"}
bad: {raises: "Weights only load failed"}
good: {prints: "finished"}
