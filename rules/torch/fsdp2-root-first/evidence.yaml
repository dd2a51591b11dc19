finding: {file: train.py, line_has: "blocks[0]"}
bad: {raises: "Error"}
good: {prints: "finished"}
