finding: {file: train.py, line_has: "model.blocks"}
replay: {ranks: 1}
bad: {raises: "do not implement forward"}
good: {prints: "finished"}
