finding: {file: train.py, line_has: "model.sample"}
replay: {ranks: 1}
bad: {raises: "has no attribute 'sample'"}
good: {prints: "finished"}
