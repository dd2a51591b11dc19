finding: {file: train.py, line_has: "batch_size=16"}
bad: {prints: "samples in a step: 32 of 8"}
good: {prints: "samples in a step: 8 of 8"}
