finding: {file: train.py, line_has: "DistributedSampler(data)"}
bad: {prints: "samples on this rank, of 16: 4"}
good: {prints: "samples on this rank, of 16: 8"}
