finding: {file: train.py, line_has: "clip_grad_value_"}
bad: {raises: "do not support"}
good: {prints: "finished"}
