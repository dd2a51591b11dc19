finding: {file: train.py, line_has: "sample ="}
bad: {hangs: true}
good: {prints: "finished"}
