finding: {file: train.py, line_has: "model.module(b"}
bad: {prints: "same on all ranks: False"}
good: {prints: "same on all ranks: True"}
