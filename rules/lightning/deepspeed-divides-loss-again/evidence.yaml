finding: {file: train.py, line_has: "accumulate_grad_batches"}
requires: ["lightning>=2"]
bad: {prints: "update: 0.25"}
good: {prints: "update: 1.0"}
