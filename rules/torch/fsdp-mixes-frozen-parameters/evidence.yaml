finding: {file: train.py, line_has: "Parallel(net)"}
bad: {raises: "Must flatten tensors with uniform"}
good: {prints: "finished"}
