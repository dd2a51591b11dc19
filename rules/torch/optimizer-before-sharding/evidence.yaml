finding: {file: train.py, line_has: "SGD"}
bad: {prints: "loss changes: False"}
good: {prints: "loss changes: True"}
