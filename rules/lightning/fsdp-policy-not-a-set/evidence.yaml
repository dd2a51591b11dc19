finding: {file: train.py, line_has: "auto_wrap"}
bad: {raises: "object is not callable"}
good: {prints: "finished"}
