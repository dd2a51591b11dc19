finding: {file: train.py, line_has: "return"}
bad: {raises: "only supports single optimizer"}
good: {prints: "stage: 2"}
