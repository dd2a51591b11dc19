finding: {file: train.py, line_has: "strict=False"}
bad: {prints: "missing keys: 8"}
good: {prints: "missing keys: 0"}
