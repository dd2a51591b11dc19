finding: {file: train.py, line_has: "stage2"}
bad: {raises: "invalid strategy name"}
good: {prints: "finished"}
