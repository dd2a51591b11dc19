finding: {file: train.py, line_has: "SGD"}
bad: {raises: "references to the model's meta-device parameters"}
good: {prints: "finished"}
