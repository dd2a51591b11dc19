finding: {file: train.py, line_has: "spare"}
bad: {raises: "Expected to have finished reduction"}
good: {prints: "finished"}
