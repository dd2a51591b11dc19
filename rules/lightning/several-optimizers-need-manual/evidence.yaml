finding: {file: train.py, line_has: "return ["}
bad: {raises: "only supported with manual optimization"}
good: {prints: "finished"}
