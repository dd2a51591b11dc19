finding: {file: train.py, line_has: "bf16"}
bad: {raises: "must have the same dtype"}
good: {prints: "finished"}
