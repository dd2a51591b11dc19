finding: {file: train.py, line_has: "uuid4"}
bad: {prints: "same on all ranks: False"}
good: {prints: "same on all ranks: True"}
