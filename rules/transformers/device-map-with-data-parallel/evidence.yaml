finding: {file: train.py, line_has: "device_map"}
replay: {ranks: 1}
bad: {raises: "not compatible with passing"}
good: {prints: "finished"}
