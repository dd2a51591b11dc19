finding: {file: train.py, line_has: "use_reentrant"}
bad: {raises: "mark a variable ready only once"}
good: {prints: "finished"}
