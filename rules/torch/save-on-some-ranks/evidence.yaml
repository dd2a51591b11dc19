finding: {file: train.py, line_has: "save_checkpoint"}
bad: {hangs: true}
good: {prints: "finished"}
