finding: {file: train.py, line_has: "optimizers="}
replay: {ranks: 1}
bad: {prints: "lr: 5e-05"}
good: {prints: "lr: 0.123"}
