finding: {file: train.py, line_has: "return {"}
bad: {raises: "pickle local object"}
good: {prints: "lr: 0.01"}
