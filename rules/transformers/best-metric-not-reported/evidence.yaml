finding: {file: train.py, line_has: "metric_for"}
replay: {ranks: 1}
bad: {raises: "not found in the evaluation metrics"}
good: {prints: "finished"}
