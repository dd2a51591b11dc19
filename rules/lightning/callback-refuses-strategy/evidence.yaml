finding: {file: train.py, line_has: "Averaging(0"}
bad: {raises: "does not currently support sharded"}
good: {prints: "finished"}
