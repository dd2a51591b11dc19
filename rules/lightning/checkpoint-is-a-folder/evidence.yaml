finding: {file: train.py, line_has: "load_from_checkpoint"}
bad: {raises: "Is a directory"}
good: {prints: "finished"}
