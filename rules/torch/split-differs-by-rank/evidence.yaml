finding: {file: train.py, line_has: "random_split(r"}
bad: {prints: "same on all ranks: False"}
good: {prints: "same on all ranks: True"}
