finding: {file: train.py, line_has: "temperature"}
replay: {ranks: 1}
bad: {raises: "Fix these issues to save"}
good: {prints: "finished"}
