finding: {file: train.py, line_has: "nn.Linear"}
replay: {ranks: 1}
bad: {raises: "Error"}
good: {prints: "finished"}
