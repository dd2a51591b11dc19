finding: {file: train.py, line_has: "merge_and"}
bad: {prints: "empty tensors: True"}
good: {prints: "empty tensors: False"}
