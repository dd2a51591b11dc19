finding: {file: train.py, line_has: "shuffle"}
replay: {ranks: 1}
bad: {raises: "mutually exclusive with shuffle"}
good: {prints: "finished"}
