finding: {file: train.py, line_has: "auto_find"}
replay: {ranks: 1}
bad: {raises: "isn't supported yet"}
good: {prints: "finished"}
