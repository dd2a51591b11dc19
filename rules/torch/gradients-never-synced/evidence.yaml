finding: {file: train.py, line_has: "backward"}
bad: {prints: "same on all ranks: False"}
good: {prints: "same on all ranks: True"}
