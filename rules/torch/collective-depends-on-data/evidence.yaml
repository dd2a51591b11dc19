finding: {file: train.py, line_has: "dist.barrier"}
bad: {hangs: true}
good: {prints: "finished"}
