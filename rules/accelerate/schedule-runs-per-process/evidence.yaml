finding: {file: train.py, line_has: "LinearLR"}
bad: {prints: "lr: 0.0"}
good: {prints: "lr: 0.0005"}
