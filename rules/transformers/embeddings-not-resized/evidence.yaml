finding: {file: train.py, line_has: "[PAD]"}
replay: {ranks: 1}
bad: {raises: "index out of range in self"}
good: {prints: "finished"}
