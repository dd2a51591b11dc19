finding: {file: train.py, line_has: "model.sample"}
bad: {raises: "mark_forward_method"}
good: {prints: "finished"}
