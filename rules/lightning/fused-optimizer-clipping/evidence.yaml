finding: {file: train.py, line_has: "fused"}
bad: {raises: "does not allow for gradient clipping"}
good: {prints: "finished"}
