finding: {file: train.py, line_has: "randn"}
replay: {ranks: 1}
bad: {raises: "must have the same dtype"}
good: {prints: "finished"}
