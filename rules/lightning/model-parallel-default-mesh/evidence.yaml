finding: {file: train.py, line_has: "Strategy()"}
bad: {prints: "same on all ranks: True"}
good: {prints: "same on all ranks: False"}
