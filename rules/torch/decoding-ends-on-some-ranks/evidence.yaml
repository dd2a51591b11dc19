finding: {file: train.py, line_has: "break"}
bad: {hangs: true}
good: {prints: "finished"}
