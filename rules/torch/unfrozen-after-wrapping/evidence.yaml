finding: {file: train.py, line_has: "(True)"}
bad: {prints: "same on all ranks: False"}
good: {prints: "same on all ranks: True"}
