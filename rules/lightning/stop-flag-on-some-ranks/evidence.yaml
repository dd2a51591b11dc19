finding: {file: train.py, line_has: "should_stop = True"}
bad: {hangs: true}
good: {prints: "epochs: 1"}
