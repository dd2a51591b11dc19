finding: {file: train.py, line_has: "torch.optim"}
bad: {raises: "in the code at the same time"}
good: {prints: "finished"}
