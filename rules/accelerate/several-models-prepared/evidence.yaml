finding: {file: train.py, line_has: "accelerator.prepare"}
bad: {raises: "multiple models"}
good: {prints: "finished"}
