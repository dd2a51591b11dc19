finding: {file: train.py, line_has: "fit(Toy"}
bad: {raises: "required to override"}
good: {prints: "finished"}
