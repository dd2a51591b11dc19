finding: {file: train.py, line_has: "num_generations"}
bad: {raises: "divisible by"}
good: {prints: "finished"}
requires: ["transformers>=4.36"]
