finding: {file: train.py, line_has: "training_epoch_end"}
bad: {raises: "has been removed in v2.0.0"}
good: {prints: "finished"}
