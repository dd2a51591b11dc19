finding: {file: train.py, line_has: "torch.load"}
bad: {raises: "No such file"}
good: {prints: "finished"}
