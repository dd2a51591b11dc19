finding: {file: train.py, line_has: "Accelerator(grad"}
bad: {prints: "updates in 2 batches: 2"}
good: {prints: "updates in 2 batches: 1"}
