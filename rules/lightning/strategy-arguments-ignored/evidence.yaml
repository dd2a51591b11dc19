finding: {file: train.py, line_has: "stage=3"}
bad: {prints: "stage: 0"}
good: {prints: "stage: 3"}
