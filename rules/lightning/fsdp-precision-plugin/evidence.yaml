finding: {file: train.py, line_has: "MixedPrecision("}
bad: {raises: "can only work with"}
good: {prints: "finished"}
