finding: {file: train.py, line_has: "64-true"}
bad: {raises: "does not support"}
good: {prints: "finished"}
