finding: {file: train.py, line_has: '"interval"'}
bad: {prints: "lr: 0.001"}
good: {prints: "lr: 0.01"}
