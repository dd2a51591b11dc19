finding: {file: train.py, line_has: "continue"}
bad: {hangs: true}
good: {prints: "finished"}
