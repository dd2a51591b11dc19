finding: {file: train.py, line_has: "temperature"}
replay: {ranks: 1}
bad: {raises: "doesn't support scalar parameters"}
good: {prints: "finished"}
