finding: {file: train.py, line_has: "sgd"}
replay: {ranks: 1}
bad: {prints: "optimizer: AdamW"}
good: {prints: "optimizer: SGD"}
