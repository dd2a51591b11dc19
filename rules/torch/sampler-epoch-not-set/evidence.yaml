finding: {file: train.py, line_has: "DistributedSampler(data)"}
bad: {prints: "same order: True"}
good: {prints: "same order: False"}
