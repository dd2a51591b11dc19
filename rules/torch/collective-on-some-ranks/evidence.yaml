finding: {file: train.py, line_has: "all_reduce"}
bad: {hangs: true}
good: {prints: "finished"}
