finding: {file: train.py, line_has: "ds-config.json"}
bad: {raises: "the path does not exist"}
good: {prints: "stage: 2"}
