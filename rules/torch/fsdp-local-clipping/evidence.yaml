finding: {file: train.py, line_has: "clip_grad"}
bad: {prints: "same on all ranks: False"}
good: {prints: "same on all ranks: True"}
