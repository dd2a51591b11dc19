finding: {file: train.py, line_has: "print(model"}
bad: {hangs: true}
good: {prints: "finished"}
