finding: {file: train.py, line_has: "batch_size=None"}
bad: {raises: "no attribute 'batch_size'"}
good: {prints: "finished"}
