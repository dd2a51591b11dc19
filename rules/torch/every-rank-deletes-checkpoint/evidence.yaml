finding: {file: train.py, line_has: "rmtree"}
bad: {raises: "FileNotFoundError"}
good: {prints: "finished"}
