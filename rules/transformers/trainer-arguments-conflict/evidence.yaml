finding: {file: train.py, line_has: "cosine_with"}
replay: {ranks: 1}
bad: {raises: "One of min_lr or min_lr_rate"}
good: {prints: "finished"}
