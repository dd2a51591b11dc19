finding: {file: train.py, line_has: "use_reentrant"}
bad: {raises: "ready only once"}
good: {prints: "finished"}
